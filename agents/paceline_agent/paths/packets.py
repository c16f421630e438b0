"""Probes on the wire: a signed header, which comes back with what the far end saw of it."""

import hashlib
import hmac
import socket
import struct
import time
from collections.abc import Iterator
from typing import NamedTuple

_HEADER = struct.Struct("!4s??Qqq")
_MAGIC, _SIGNATURE_BYTES = b"PCL1", 16
PROBE_BYTES = _HEADER.size + _SIGNATURE_BYTES
FRAMING_BYTES = 14 + 20 + 8  # Ethernet, IPv4, UDP

# Python 3.11 has no names for these.
_IP_PKTINFO, _IP_RECVTOS, _SO_TIMESTAMPNS = 8, 13, 35
_PKTINFO, _TIMESPEC = struct.Struct("i4s4s"), struct.Struct("ll")
_ECN_CAPABLE, _CONGESTED = 0b10, 0b11
_MOST_READ_AT_ONCE = 1024


class Probe(NamedTuple):
    answer: bool
    marked: bool
    number: int
    arrived_ns: int = 0
    """By the far end's clock, so only differences count."""
    held_ns: int = 0


class Arrival(NamedTuple):
    probe: Probe
    sender: tuple[str, int]
    interface: int
    marked: bool
    at_ns: int
    """The kernel's time stamp, which a busy process does not delay."""


class ProbeSocket:
    """Signs what it sends with the Fabric's key and its own address, and reads nothing unsigned."""

    def __init__(self, address: str, port: int, key: bytes, dscp: int) -> None:
        self._address, self._key = address, key
        self._socket = udp = socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        try:
            udp.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, dscp << 2 | _ECN_CAPABLE)
            udp.setsockopt(socket.IPPROTO_IP, _IP_RECVTOS, 1)
            udp.setsockopt(socket.IPPROTO_IP, _IP_PKTINFO, 1)
            udp.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
            udp.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**20)
            udp.bind((address, port))
        except OSError:
            udp.close()
            raise

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def seal(self, probe: Probe, size: int = PROBE_BYTES) -> bytes:
        header = _HEADER.pack(_MAGIC, *probe)
        return (header + self._signature(header, self._address)).ljust(size, b"\0")

    def send(self, packet: bytes, to: tuple[str, int], interface: int = 0) -> int:
        """The bytes put on the wire. A link that is down or full just loses the probe."""
        source = _PKTINFO.pack(interface, socket.inet_aton(self._address), bytes(4))
        try:
            self._socket.sendmsg([packet], [(socket.IPPROTO_IP, _IP_PKTINFO, source)], 0, to)
        except OSError:
            return 0
        return len(packet) + FRAMING_BYTES

    def receive(self) -> Iterator[Arrival]:
        for _ in range(_MOST_READ_AT_ONCE):
            try:
                packet, notes, _, sender = self._socket.recvmsg(PROBE_BYTES, 256)
            except OSError:
                return
            header, signature = packet[: _HEADER.size], packet[_HEADER.size :]
            if not hmac.compare_digest(signature, self._signature(header, sender[0])):
                continue
            note = {(level, kind): data for level, kind, data in notes}
            stamp = note.get((socket.SOL_SOCKET, _SO_TIMESTAMPNS))
            seconds, nanoseconds = _TIMESPEC.unpack(stamp) if stamp else (0, time.time_ns())
            yield Arrival(
                probe=Probe(*_HEADER.unpack(header)[1:]),
                sender=sender,
                interface=_PKTINFO.unpack(note[socket.IPPROTO_IP, _IP_PKTINFO])[0],
                marked=note[socket.IPPROTO_IP, socket.IP_TOS][0] & _CONGESTED == _CONGESTED,
                at_ns=seconds * 10**9 + nanoseconds,
            )

    def answer_all(self, by_same_interface: bool) -> int:
        """With the header alone, which is the least that a signed probe can hold."""
        sent = 0
        for probe, sender, interface, marked, at_ns in self.receive():
            if not probe.answer:
                answer = Probe(True, marked, probe.number, at_ns, time.time_ns() - at_ns)
                sent += self.send(self.seal(answer), sender, interface * by_same_interface)
        return sent

    def _signature(self, header: bytes, address: str) -> bytes:
        # Keyed BLAKE2 is a MAC by design, at a fraction of HMAC's cost for so few bytes.
        signed = header + address.encode()
        return hashlib.blake2b(signed, key=self._key, digest_size=_SIGNATURE_BYTES).digest()
