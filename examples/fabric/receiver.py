"""A fabric controller for the `webhook` driver. Put calls to your own switches into `Switches`."""

import argparse
import hmac
import json
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

Cuts = list[dict[str, Any]]
MAX_BODY_BYTES = 65_536


class Switches:
    """These only remember. Real ones must report what they do, not what they were told."""

    def __init__(self) -> None:
        self._cuts: Cuts = []

    def write(self, cuts: Cuts) -> None:
        if cuts != self._cuts:
            print("cuts:", json.dumps(cuts), flush=True)
        self._cuts = cuts

    def read(self) -> Cuts:
        return self._cuts


class Controller(ThreadingHTTPServer):
    def __init__(self, address: tuple[str, int], tls: ssl.SSLContext, token: str) -> None:
        super().__init__(address, Handler)
        self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.token, self.switches = token, Switches()
        self._lock = threading.Lock()
        self._latest, self._expires_at = ("", 0), float("inf")

    def put(self, plan: dict[str, Any]) -> bool:
        """Refuses a plan older than the last, such as a request that timed out and came late."""
        uid, generation = plan["uid"], int(plan["generation"])
        cuts, life_s = list(plan["cuts"]), float(plan["expiresInSeconds"])
        with self._lock:
            if uid == self._latest[0] and generation < self._latest[1]:
                return False
            self._latest, self._expires_at = (uid, generation), time.monotonic() + life_s
            self.switches.write(cuts)
            return True

    def restore(self) -> None:
        with self._lock:
            self._expires_at = float("inf")
            self.switches.write([])

    def service_actions(self) -> None:
        if time.monotonic() > self._expires_at:
            self.restore()


class Handler(BaseHTTPRequestHandler):
    server: Controller
    timeout = 10

    def do_GET(self) -> None:
        if self._authorized():
            self._answer(200)

    def do_PUT(self) -> None:
        if self._authorized():
            try:
                length = min(abs(int(self.headers["Content-Length"])), MAX_BODY_BYTES)
                self._answer(200 if self.server.put(json.loads(self.rfile.read(length))) else 409)
            except (ValueError, TypeError, KeyError):
                self.send_error(400)

    def do_DELETE(self) -> None:
        if self._authorized():
            self.server.restore()
            self._answer(200)

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """The operator asks every few seconds."""

    def _authorized(self) -> bool:
        given = self.headers.get("Authorization", "").encode()
        if not (matches := hmac.compare_digest(given, f"Bearer {self.server.token}".encode())):
            self.send_error(401)
        return matches

    def _answer(self, status: int) -> None:
        body = json.dumps({"cuts": self.server.switches.read()}).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=9443)
    parser.add_argument("--pem", required=True, help="the server's key and certificate")
    parser.add_argument("--token-file", type=Path, required=True)
    options = parser.parse_args()

    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(options.pem)
    token = options.token_file.read_text().strip()
    Controller((options.address, options.port), tls, token).serve_forever()


if __name__ == "__main__":
    main()
