"""Holds each packet that a spine routes into a tun device, then hands it back to the kernel.

It does the work of netem, which not every kernel has.
"""

import contextlib
import fcntl
import os
import select
import struct
import sys
import time
from collections import defaultdict, deque
from pathlib import Path
from typing import NoReturn

from paceline_lab.delays import DelayTable, Pair

DEVICE = "delay"

_TUNSETIFF = 0x400454CA
_BARE_IP_PACKETS = 0x1001  # IFF_TUN | IFF_NO_PI
_SOURCE_NODE, _DESTINATION_NODE = 14, 18  # the third byte of each address in an IPv4 header
_MAX_HELD = 20_000


def hold_packets(tun: int, table: DelayTable) -> NoReturn:
    # One queue a pair, so that lowering a delay reorders nothing.
    queues: defaultdict[Pair, deque[tuple[float, bytes]]] = defaultdict(deque)
    while True:
        for queue in queues.values():
            while queue and queue[0][0] <= time.monotonic():
                with contextlib.suppress(OSError):  # a wire may lose a packet
                    os.write(tun, queue.popleft()[1])

        next_due = min((queue[0][0] for queue in queues.values() if queue), default=None)
        timeout = None if next_due is None else max(0.0, next_due - time.monotonic())
        readable, _, _ = select.select([tun], [], [], timeout)
        if readable and (packet := os.read(tun, 2**16))[0] >> 4 == 4:
            pair = packet[_SOURCE_NODE], packet[_DESTINATION_NODE]
            if len(queues[pair]) < _MAX_HELD:
                queues[pair].append((time.monotonic() + table.seconds(pair), packet))


if __name__ == "__main__":
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", DEVICE.encode(), _BARE_IP_PACKETS))
    hold_packets(device, DelayTable(Path(sys.argv[1])))
