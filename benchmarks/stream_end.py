"""One end of a stream of messages, by Paceline's transport, the kernel's MPTCP, or plain TCP."""

import argparse
import json
import socket
import time
from collections.abc import Callable
from pathlib import Path

from paceline_lab.host import wait_until
from paceline_torch._transport.interfaces import usable_interfaces
from paceline_torch._transport.receiver import Receiver
from paceline_torch._transport.sender import Sender
from paceline_torch._transport.sockets import Offer

MESSAGE_BYTES = 8 * 2**20
WAYS = "multipath", "mptcp", "tcp"
_TIMEOUT_S = 60


def receive(way: str, meeting: Path) -> None:
    """Until it is killed."""
    message, interfaces = memoryview(bytearray(MESSAGE_BYTES)), usable_interfaces()
    if way == "multipath":
        receiver = Receiver("it", interfaces, 2, lambda _: message, lambda: None)
        meeting.write_text(receiver.offer.encode() + "\n")
        while True:
            with receiver.next_message(3600):
                pass
    (listener := _socket(way)).bind((interfaces[0].address, 0))
    listener.listen()
    meeting.write_text(json.dumps(listener.getsockname()) + "\n")
    connection, _ = listener.accept()
    while connection.recv_into(message, 0, socket.MSG_WAITALL):
        connection.sendall(b".")


def connect(way: str, meeting: Path) -> Callable[[], object]:
    """What is returned sends one message, and waits until it has all arrived."""
    wait_until("it listens", lambda: meeting.exists() and meeting.read_text(), period_s=0.02)
    text = meeting.read_text()
    message = memoryview(bytearray(b"x") * MESSAGE_BYTES)
    if way == "multipath":
        sender = Sender("it", usable_interfaces(), Offer.decode(text), 2)

        def send() -> None:
            sender.await_room(_TIMEOUT_S)
            sender.post(message)
            sender.flush(_TIMEOUT_S)

        return send
    (connection := _socket(way)).connect(tuple(json.loads(text)))

    def send_plainly() -> None:
        connection.sendall(message)
        connection.recv(1)

    return send_plainly


def _socket(way: str) -> socket.socket:
    own = socket.socket(proto=socket.IPPROTO_MPTCP if way == "mptcp" else 0)
    own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return own


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=WAYS)
    parser.add_argument("meeting", type=Path)
    parser.add_argument("--send-for", type=float, help="In seconds. Without it, it receives.")
    options = parser.parse_args()
    if not options.send_for:
        receive(options.way, options.meeting)
    send = connect(options.way, options.meeting)
    until = time.time() + options.send_for
    while (began := time.time()) < until:
        send()
        print(began, time.time(), flush=True)


if __name__ == "__main__":
    main()
