"""Runs an unchanged training script as one rank, with its gloo connections led through relays.

gloo's ranks find one another by addresses that they put in a store. This rank's store hands out
the address of a delaying relay in place of each peer's own.
"""

import asyncio
import contextlib
import functools
import os
import re
import runpy
import socket
import struct
import sys
import threading
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, Store

from paceline_lab.delays import DelayTable
from paceline_lab.relay import relay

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
        self._relays = asyncio.new_event_loop()
        threading.Thread(target=self._relays.run_forever, daemon=True).start()

    def set(self, key: str, value: bytes) -> None:  # type: ignore[override]
        if address := _ADDRESS.search(value):
            self._own_port = int.from_bytes(address[1])
        self._store.set(key, value)  # type: ignore[arg-type]

    def get(self, key: str) -> bytes:
        value = self._store.get(key)
        if not (address := _ADDRESS.search(value)):
            return value
        pair, port = (self._rank, int(key.rpartition("/")[2])), int.from_bytes(address[1])
        listener = self._listen_in_place_of(port)
        detour = relay(listener, (_LOOPBACK, port), lambda: self._delays.seconds(pair))
        asyncio.run_coroutine_threadsafe(detour, self._relays)
        relay_port: int = listener.getsockname()[1]
        return value[: address.start(1)] + relay_port.to_bytes(2) + value[address.end(1) :]

    def add(self, key: str, value: int) -> int:
        return self._store.add(key, value)

    def check(self, keys: list[str]) -> bool:
        return self._store.check(keys)

    def wait(self, keys: list[str], timeout: timedelta = timedelta(minutes=5)) -> None:
        self._store.wait(keys, timeout)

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


def main() -> None:
    delays, script = map(Path, sys.argv[1:3])
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    meeting = FileStore(str(delays.with_name("store")), world_size)
    store = DetouringStore(meeting, rank, DelayTable(delays))
    dist.init_process_group = functools.partial(
        dist.init_process_group, store=store, rank=rank, world_size=world_size
    )
    sys.argv, sys.path[:0] = sys.argv[2:], [str(script.parent)]
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main()
