"""A port that serves HTTP, with aiohttp's defaults set right for a streaming proxy."""

import asyncio
import contextlib
import errno
import functools
import os
import socket
import ssl
import sys
from collections.abc import Awaitable, Callable, Iterator

from aiohttp import web
from yarl import URL

from gateway.concurrency import Tasks
from gateway.config import ConfigError, Settings
from gateway.config.settings import ListenerTls
from gateway.protocol.headers import MAX_HEADER_SIZE

_KEEP_ALIVE = 620.0
"""Above the idle time of common load balancers (60 to 600 s), so that it is they who close a connection."""
_LAST_WRITES = 1.0
_BACKLOG = 2048


class Listener:
    url: str

    def __init__(self, handle: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]) -> None:
        self._http = web.Server(
            handle,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            keepalive_timeout=_KEEP_ALIVE,
            max_field_size=MAX_HEADER_SIZE,
        )
        self._socket: asyncio.Server | None = None
        self._late = Tasks()

    async def open(
        self,
        setting: str,
        host: str,
        port: int,
        tls: ListenerTls | None = None,
        bound: socket.socket | None = None,
    ) -> None:
        """`bound` is a socket for that host and port which a supervisor has made."""
        self._tls = tls_context(tls)
        listen = functools.partial(
            asyncio.get_running_loop().create_server, self._http, ssl=self._tls, backlog=_BACKLOG
        )
        with _explaining(setting, host, port):
            self._socket = await (listen(sock=bound) if bound else listen(host, port))
        self.url = url_of(self._socket.sockets[0], host, tls)

    def present(self, renewed: ssl.SSLContext | None) -> None:
        """Gives new connections another certificate. A listening socket cannot change its own context."""
        if self._tls:
            self._tls.sni_callback = lambda connection, *_: setattr(connection, "context", renewed)

    @property
    def has_connections(self) -> bool:
        return bool(self._http.connections)

    def stop_accepting(self) -> None:
        """Still serves the connections that the kernel has accepted, which a plain close would reset."""
        server, self._socket = self._socket, None
        if server is None:
            return
        spares = [socket.socket(fileno=os.dup(each.fileno())) for each in server.sockets]
        server.close()
        for spare in spares:
            with spare, contextlib.suppress(OSError):
                spare.setblocking(False)
                while True:
                    self._late.spawn(self._adopt(spare.accept()[0]))

    async def _adopt(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            await asyncio.get_running_loop().connect_accepted_socket(self._http, connection, ssl=self._tls)

    async def close(self) -> None:
        if self._socket:
            self._socket.close()
        await self._late.close()
        self._http.pre_shutdown()
        await self._http.shutdown(_LAST_WRITES)


def bind_for_workers(settings: Settings) -> list[socket.socket]:
    """A socket for each worker. Linux deals connections out evenly among them; elsewhere they share one."""
    with _explaining("port", settings.host, settings.port):
        family, *_, address = min(socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM))
        # First without SO_REUSEPORT, which would let this gateway share the port of another unawares.
        with socket.create_server(address, family=family, backlog=_BACKLOG) as alone:
            if sys.platform != "linux":
                return [alone.dup() for _ in range(settings.workers)]
            address = alone.getsockname()
        return [
            socket.create_server(address, family=family, backlog=_BACKLOG, reuse_port=True)
            for _ in range(settings.workers)
        ]


def url_of(listening: socket.socket, host: str, tls: ListenerTls | None = None) -> str:
    return str(URL.build(scheme="https" if tls else "http", host=host, port=listening.getsockname()[1]))


@contextlib.contextmanager
def _explaining(setting: str, host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror
        if error.errno == errno.EADDRINUSE:
            reason = f"the port is in use; choose another with --{setting.replace('_', '-')}"
        raise ConfigError(f"{setting}: cannot listen on {host}:{port}: {reason}") from None


def tls_context(settings: ListenerTls | None) -> ssl.SSLContext | None:
    try:
        return settings.context() if settings else None
    except ValueError as error:  # the files have changed since the settings were read
        raise ConfigError(f"tls: {error}") from None
