"""Listening, and stopping in good order."""

import asyncio
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Address, IPv6Address, ip_address
from types import FrameType

import uvicorn
import uvloop

from qmill._server import limits
from qmill._server.access import Access
from qmill._server.app import BODIES, create_app
from qmill._server.dispatcher import Dispatcher
from qmill._server.errors import ApiError
from qmill._server.log import log
from qmill._server.metrics import Metrics
from qmill._server.served import Served

_WORKERS = 32 + limits.COMPILING
"""Threads that template, tokenize and compile grammars. Slow grammars cannot take them all."""
_KEEP_ALIVE_SECONDS = 130
"""Longer than clients and proxies keep an idle connection, so none sends on one that is closing."""
_LAST_WRITE_SECONDS = 2


Address = IPv4Address | IPv6Address


def resolve(host: str) -> Address:
    """Of a name with several addresses, the first for IPv4."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except OSError as error:
        raise OSError(f"cannot find the host {host!r}: {error.strerror}") from None
    return ip_address(min(found, key=lambda entry: entry[0])[4][0])


def bind(address: Address, port: int) -> socket.socket:
    """Takes the port, and refuses connections until a `Server` runs on it."""
    listener = socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limits.UNREAD_SECONDS * 1000)
    try:
        listener.bind((str(address), port))
    except OSError as error:
        listener.close()
        raise OSError(f"cannot listen on {address}, port {port}: {error.strerror}") from None
    return listener


class Server(uvicorn.Server):
    """After `stop`, running requests have `grace` seconds to finish."""

    def __init__(self, served: Served, access: Access, max_queue: int, grace: float) -> None:
        for body in BODIES.values():
            body.model_rebuild()
        metrics = Metrics(served.engine)
        self._dispatcher = Dispatcher(served.engine, metrics, max_queue)
        self._workers = ThreadPoolExecutor(_WORKERS, "qmill-requests")
        self._grace = grace
        self._deadline = float("inf")
        config = uvicorn.Config(
            create_app(served, access, self._dispatcher, metrics, self._workers),
            http="h11",  # httptools has no limit on headers, and drops the body of an h2c upgrade.
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,  # It would show a key that a client put in the query string.
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)

    def run_on(self, listener: socket.socket, ready: Callable[[], None] = lambda: None) -> None:
        """Returns once it has stopped. Raises `RuntimeError` if that was for a lost device."""
        listener.listen(self.config.backlog)
        try:
            # asyncio's own loop gives up the GIL for each write, and then waits for a worker.
            uvloop.run(self._run(listener, ready))
        finally:
            self._workers.shutdown(wait=False, cancel_futures=True)

    def stop(self) -> None:
        """Any thread may call it. The second call ends the running requests at once."""
        self._deadline = time.monotonic() + (0 if self.should_exit else self._grace)
        self.should_exit = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.stop()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if running := len(self.server_state.tasks):
            log.info("stopping: %d requests have %g s to finish", running, self._grace)
        closing = asyncio.ensure_future(super().shutdown(sockets))
        while not closing.done() and time.monotonic() < self._deadline:
            await asyncio.wait([closing], timeout=0.05)
        self._dispatcher.close(ApiError(503, "the server is stopping"))
        await asyncio.wait([closing], timeout=_LAST_WRITE_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await closing

    async def _run(self, listener: socket.socket, ready: Callable[[], None]) -> None:
        dispatching = asyncio.ensure_future(self._dispatcher.run())
        dispatching.add_done_callback(lambda _: self.stop())
        asyncio.get_running_loop().call_soon(ready)  # By then `serve` handles the signals.
        await self.serve([listener])
        self._dispatcher.close(ApiError(503, "the server is stopping"))
        await dispatching
