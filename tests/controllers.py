"""The example's fabric controller, made to misbehave as a file says. It also runs as a script."""

import runpy
import ssl
import sys
import threading
from pathlib import Path

import trustme

from paceline_lab.paths import FABRIC_EXAMPLES

example = runpy.run_path(str(FABRIC_EXAMPLES / "receiver.py"))
TOKEN = "open-sesame"


class FickleHandler(example["Handler"]):
    def parse_request(self):
        parsed, mood = super().parse_request(), self.server.mood.read_text()
        self.server.requests.append(self.command)
        if mood == "silent":
            self.server.closing.wait(30)
        elif mood == "failing":
            self.send_error(503)
        elif mood == "redirecting":
            self.send_response(307)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
        elif mood == "babbling" or (mood == "ignoring" and self.command == "PUT"):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200)
            self.end_headers()
        else:
            return parsed
        return False


def fickle_controller(folder, address, port=0):
    """Leaves the driver's credentials in `folder/secret`, and reads `folder/mood`."""
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(address).configure_cert(tls)
    server = example["Controller"]((address, port), tls, TOKEN)
    server.RequestHandlerClass, server.requests = FickleHandler, []
    server.mood, server.closing = folder / "mood", threading.Event()
    server.mood.write_text("obedient")
    (folder / "secret").mkdir()
    authority.cert_pem.write_to_path(folder / "secret/ca.crt")
    (folder / "secret/token").write_text(TOKEN + "\n")
    return server


if __name__ == "__main__":
    fickle_controller(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])).serve_forever()
