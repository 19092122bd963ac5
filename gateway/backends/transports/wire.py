"""HTTP requests to one origin, straight on aiohttp's connection pool and parser.

ClientSession would spend a fifth of a call's CPU time on what a proxy must turn off: cookies, redirects,
automatic headers and retries. `Connection.protocol` is undocumented, so aiohttp's version is capped.
"""

import asyncio
import socket
import ssl
import sys
from collections.abc import Mapping

import aiohttp
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError, RawResponseMessage
from yarl import URL

from gateway.protocol.headers import MAX_HEADER_SIZE

# Below the 5 s of Node and uvicorn, so that a server does not close a connection just as it is reused.
_KEEP_ALIVE = 4.0
_MAX_SPOILED = 100
_SURELY_READ = 64 * 1024


class Response:
    """Its connection returns to the pool by itself at the end of the body. Before that, close it."""

    __slots__ = ("_closed", "_connection", "content", "headers", "sent_headers", "status", "url")

    def __init__(
        self,
        url: URL,
        sent_headers: Mapping[str, str],
        head: RawResponseMessage,
        content: aiohttp.StreamReader,
        connection: Connection,
    ) -> None:
        self.url = url
        self.sent_headers = sent_headers
        self.status = head.code
        self.headers = head.headers
        self.content = content
        self._connection = connection
        # After a broken chunk, aiohttp closes the connection and leaves the body's reader waiting.
        protocol = connection.protocol
        self._closed = None if protocol is None or content.is_eof() else protocol.closed
        if self._closed:
            self._closed.add_done_callback(self.close)
            self._closed.remove_done_callback(asyncio.Future.exception)
            self._closed.add_done_callback(asyncio.Future.exception)  # or asyncio would log each reset
        content.on_eof(self._ended)

    def _ended(self) -> None:
        if self._closed:
            self._closed.remove_done_callback(self.close)
        _give_back(self._connection, reusable=True)

    @property
    def content_type(self) -> str:
        return self.headers.get("Content-Type", "").partition(";")[0].strip().lower()

    async def read(self) -> bytes:
        """The next piece of the body, or nothing at its end. Unlike `readany`, it copies none."""
        piece = b""
        while not piece and not self.content.at_eof():
            piece, _ = await self.content.readchunk()
        return piece

    def close(self, _: object = None) -> None:
        if not self.content.is_eof():
            self.content.set_exception(aiohttp.ClientConnectionError("The response was closed"))
            _give_back(self._connection, reusable=False)


class Wire:
    def __init__(self, origin: URL, connect_timeout: float) -> None:
        self._origin = origin.origin()
        self._timeout = aiohttp.ClientTimeout(connect=connect_timeout)
        self._target: aiohttp.ClientRequest | None = None
        # The limits on calls and streams bound the connections; a queue here would only hide them.
        self._pool = aiohttp.TCPConnector(
            limit=0, keepalive_timeout=_KEEP_ALIVE, socket_factory=_probing_socket
        )

    async def request(
        self, method: str, url: URL, headers: Mapping[str, str], body: bytes, tls: ssl.SSLContext | bool
    ) -> Response:
        """Sends exactly these headers. Raises ClientError; one about connecting means nothing was sent."""
        if self._target is None or self._target.ssl is not tls:
            self._target = aiohttp.ClientRequest(
                "GET", self._origin, ssl=tls, loop=asyncio.get_running_loop()
            )
        message = _head(method, url, headers, len(body)) + body
        for _ in range(_MAX_SPOILED):
            try:
                connection = await self._pool.connect(self._target, [], self._timeout)
            except TimeoutError:
                raise aiohttp.ConnectionTimeoutError from None
            protocol = connection.protocol
            if protocol is not None and not protocol.should_close:
                break
            connection.close()  # it was sent something while idle, which would pass for our response
        try:
            if protocol is None or protocol.transport is None or protocol.transport.is_closing():
                raise aiohttp.ServerDisconnectedError
            protocol.set_response_params(read_until_eof=True, max_field_size=MAX_HEADER_SIZE)
            protocol.transport.write(message)
            head, content = await protocol.read()
            while head.code < 200 and head.code != 101:  # such as 103 Early Hints
                head, content = await protocol.read()
            if head.code >= 300 and len(body) > _SURELY_READ:
                protocol.force_close()  # beneath TLS, `_give_back` cannot see what is left unsent
        except BaseException as error:
            _give_back(connection, reusable=False)
            if isinstance(error, HttpProcessingError | aiohttp.EofStream):
                raise aiohttp.ClientPayloadError("The response is not HTTP") from None
            raise
        return Response(url, headers, head, content, connection)

    async def close(self) -> None:
        await self._pool.close()


def _head(method: str, url: URL, headers: Mapping[str, str], length: int) -> bytes:
    lines = [f"{method} {url.raw_path_qs} HTTP/1.1", *map(": ".join, headers.items())]
    if method != "GET":
        lines.append(f"content-length: {length}")
    unbroken = "".join(lines)
    if "\r" in unbroken or "\n" in unbroken or "\0" in unbroken:
        raise ValueError("A header holds a line break or NUL")
    return "\r\n".join([*lines, "\r\n"]).encode("utf-8", "surrogateescape")


def _give_back(connection: Connection, *, reusable: bool) -> None:
    transport = connection.transport
    # A server may answer before it has read the request, and then never read the rest.
    if transport and transport.get_write_buffer_size():
        transport.abort()
        reusable = False
    if reusable:
        connection.release()
    else:
        connection.close()


def _probing_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A stream may be silent for hours, and only TCP can find out that its other end has vanished."""
    opened = socket.socket(*address[:3])
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
    return opened
