"""Leads the connections of a local rank through delaying relays. It needs no root.

gloo's ranks find one another by addresses that they put in a store. This rank's store hands out
the address of a relay in place of each peer's own.
"""

import asyncio
import contextlib
import os
import re
import socket
import struct
import threading
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from torch._C._distributed_c10d import FileStore, Store

from paceline_lab.delays import DelayTable
from paceline_lab.relay import relay
from paceline_torch._transport.interfaces import INTERFACES_ENV
from paceline_torch._transport.sockets import Offer

_LOOPBACK = "127.0.0.1"
# A sockaddr_in: the family, a port, and the address.
_ADDRESS = re.compile(
    struct.pack("H", socket.AF_INET) + b"(..)" + re.escape(socket.inet_aton(_LOOPBACK)), re.DOTALL
)


class DetouringStore(Store):
    def __init__(self, store: Store, rank: int, delays: DelayTable) -> None:
        super().__init__()
        self._store, self._rank, self._delays = store, rank, delays
        self._own_port = 0
        self._started: list[object] = []  # the loop itself holds tasks only weakly
        self._relays = asyncio.new_event_loop()
        threading.Thread(target=self._relays.run_forever, daemon=True).start()

    def set(self, key: str, value: bytes) -> None:  # type: ignore[override]
        if address := _ADDRESS.search(value):
            self._own_port = int.from_bytes(address[1])
        self._store.set(key, value)  # type: ignore[arg-type]

    def get(self, key: str) -> bytes:
        value = self._store.get(key)
        if offered_by := re.search(r"/offer/(\d+)-", key):
            return self._through_relay(Offer.decode(value), int(offered_by[1])).encode().encode()
        if not (address := _ADDRESS.search(value)):
            return value
        peer, port = int(key.rpartition("/")[2]), int.from_bytes(address[1])
        relay_port = self._start_relay(self._listen_in_place_of(port), peer, port)
        return value[: address.start(1)] + relay_port.to_bytes(2) + value[address.end(1) :]

    def add(self, key: str, value: int) -> int:
        return self._store.add(key, value)

    def compare_set(self, key: str, expected: bytes, desired: bytes) -> bytes:  # type: ignore[override]
        return self._store.compare_set(key, expected, desired)  # type: ignore[arg-type]

    def check(self, keys: list[str]) -> bool:
        return self._store.check(keys)

    def wait(self, keys: list[str], timeout: timedelta = timedelta(minutes=5)) -> None:
        self._store.wait(keys, timeout)

    def _through_relay(self, offer: Offer, peer: int) -> Offer:
        """For delegated transfers."""
        ((loopback, port),) = offer.listeners
        relay_port = self._start_relay(socket.create_server((_LOOPBACK, 0)), peer, port)
        return replace(offer, listeners=[(loopback, relay_port)])

    def _start_relay(self, listener: socket.socket, peer: int, peer_port: int) -> int:
        pair = self._rank, peer
        detour = relay(listener, (_LOOPBACK, peer_port), lambda: self._delays.seconds(pair))
        self._started.append(asyncio.run_coroutine_threadsafe(detour, self._relays))
        return int(listener.getsockname()[1])

    def _listen_in_place_of(self, peer_port: int) -> socket.socket:
        """gloo picks the end that connects by comparing ports, so the answer must not change."""

        def sides(port: int) -> tuple[bool, bool]:
            own = self._own_port
            return port < own, socket.htons(port) < socket.htons(own)

        for port in sorted(range(1024, 2**16), key=lambda port: abs(port - peer_port)):
            if sides(port) == sides(peer_port):
                with contextlib.suppress(OSError):
                    return socket.create_server((_LOOPBACK, port))
        raise OSError("no port is free for a relay")


def detoured_store(delays: Path, rank: int, world_size: int, job: str = "job") -> Store:
    """For `init_process_group`, in a pipeline whose stages are in the order of its ranks.

    Jobs of different names may share one table of delays.
    """
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ[INTERFACES_ENV] = "lo"
    meeting = FileStore(str(delays.with_name(f"{job}.store")), world_size)
    return DetouringStore(meeting, rank, DelayTable(delays))
