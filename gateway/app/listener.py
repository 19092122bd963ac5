"""A port that serves HTTP, with aiohttp's defaults set right for a streaming proxy."""

import asyncio
import errno
import ssl
from collections.abc import Awaitable, Callable

from aiohttp import web
from yarl import URL

from gateway.config import ConfigError
from gateway.config.settings import ListenerTls

_KEEP_ALIVE = 620.0
"""Above the idle time of common load balancers (60 to 600 s), so that it is they who close a connection."""
_MAX_HEADER = 64 * 1024
_LAST_WRITES = 1.0


class Listener:
    url: str

    def __init__(self, handle: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]) -> None:
        self._http = web.Server(
            handle,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            keepalive_timeout=_KEEP_ALIVE,
            max_field_size=_MAX_HEADER,
        )
        self._socket: asyncio.Server | None = None

    async def open(self, setting: str, host: str, port: int, tls: ListenerTls | None = None) -> None:
        context = _tls_context(tls) if tls else None
        try:
            loop = asyncio.get_running_loop()
            self._socket = await loop.create_server(self._http, host, port, ssl=context, backlog=2048)
        except OSError as error:
            reason = error.strerror
            if error.errno == errno.EADDRINUSE:
                reason = f"the port is in use; choose another with --{setting.replace('_', '-')}"
            raise ConfigError(f"{setting}: cannot listen on {host}:{port}: {reason}") from None
        port = self._socket.sockets[0].getsockname()[1]
        self.url = str(URL.build(scheme="https" if tls else "http", host=host, port=port))

    def stop_accepting(self) -> None:
        if self._socket:
            self._socket.close()

    async def close(self) -> None:
        self.stop_accepting()
        self._http.pre_shutdown()
        await self._http.shutdown(_LAST_WRITES)


def _tls_context(settings: ListenerTls) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.cert, settings.key)
    except OSError as error:
        raise ConfigError(f"tls: cannot use these files: {error}") from None
    return context
