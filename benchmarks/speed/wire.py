"""A loopback proxy with the speed and the delay of a slower link."""

import asyncio
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import get_context
from typing import Any

_CHUNK = 2**17
# How far a connection's bytes may be queued for the wire. It makes up for sleeps that overrun.
_QUEUE_SECONDS = 0.004


class _Wire:
    """One direction of the link, which all connections share."""

    def __init__(self, gbits: Any, delay: float) -> None:
        self._gbits, self._delay, self._free_at = gbits, delay, 0.0

    async def carry(self, source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
        arrivals: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def deliver() -> None:
            while True:
                due, data = await arrivals.get()
                await asyncio.sleep(due - time.monotonic())
                if not data:
                    return target.close()
                target.write(data)

        delivery = asyncio.create_task(deliver())
        with suppress(OSError):
            while data := await source.read(_CHUNK):
                self._free_at = max(self._free_at, time.monotonic()) + 8 * len(data) / (self._gbits.value * 1e9)
                arrivals.put_nowait((self._free_at + self._delay, data))
                await asyncio.sleep(self._free_at - _QUEUE_SECONDS - time.monotonic())
        arrivals.put_nowait((0, b""))
        await delivery


def _proxy(listener: socket.socket, port: int, gbits: Any, round_trip: float) -> None:
    up, down = _Wire(gbits, round_trip / 2), _Wire(gbits, round_trip / 2)

    async def connect(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        to_client.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await asyncio.sleep(round_trip)  # the handshake
        from_server, to_server = await asyncio.open_connection("127.0.0.1", port, limit=_CHUNK)
        await asyncio.gather(up.carry(from_client, to_server), down.carry(from_server, to_client))

    async def serve() -> None:
        await (await asyncio.start_server(connect, sock=listener, backlog=512)).serve_forever()

    asyncio.run(serve())


@contextmanager
def slow_link(port: int, gbits: float, round_trip: float = 0) -> Iterator[tuple[int, Any]]:
    """The proxy's own port, and the link's speed, whose `value` can be set."""
    context = get_context("spawn")
    speed = context.Value("d", gbits)
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        process = context.Process(target=_proxy, args=(listener, port, speed, round_trip))
        process.start()
        try:
            yield listener.getsockname()[1], speed
        finally:
            process.kill()
