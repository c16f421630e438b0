"""A TCP relay that can hold back what it carries.

As a program it lets kubectl into the lab: it runs inside, and is handed a socket that listens on
the host's loopback. So no link joins the lab to the host's network.
"""

import asyncio
import contextlib
import socket
import sys
from collections.abc import Callable

Address = tuple[str, int]

_CHUNK_BYTES = 256 * 1024
_CHUNKS_IN_FLIGHT = 1024


async def relay(listener: socket.socket, target: Address, delay_s: Callable[[], float]) -> None:
    """Carry each connection to the target, with the delay added in both directions."""

    async def serve(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        with contextlib.closing(to_client), contextlib.suppress(OSError, ExceptionGroup):
            from_target, to_target = await asyncio.open_connection(*target)
            with contextlib.closing(to_target):
                async with asyncio.TaskGroup() as directions:
                    directions.create_task(_carry(from_client, to_target, delay_s))
                    directions.create_task(_carry(from_target, to_client, delay_s))

    server = await asyncio.start_server(serve, sock=listener)
    await server.serve_forever()


async def _carry(
    source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay_s: Callable[[], float]
) -> None:
    """Reading goes on while earlier bytes wait, so this adds latency and limits no rate."""
    clock = asyncio.get_running_loop().time
    in_flight = asyncio.Queue[tuple[float, bytes]](_CHUNKS_IN_FLIGHT)
    sink.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def deliver() -> None:
        while True:
            due, chunk = await in_flight.get()
            await asyncio.sleep(due - clock())
            if not chunk:
                return sink.write_eof()
            sink.write(chunk)
            await sink.drain()

    async with asyncio.TaskGroup() as delivery:
        delivery.create_task(deliver())
        while chunk := await source.read(_CHUNK_BYTES):
            await in_flight.put((clock() + delay_s(), chunk))
        await in_flight.put((0.0, b""))


if __name__ == "__main__":
    host, port = sys.argv[1:]
    asyncio.run(relay(socket.socket(fileno=0), (host, int(port)), delay_s=lambda: 0.0))
