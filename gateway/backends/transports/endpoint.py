"""A backend's URL: connections, TLS, credentials, redirects, and what each HTTP failure means."""

import asyncio
import contextlib
import os
import re
import socket
import ssl
import sys
from collections.abc import Mapping

import aiohttp
from yarl import URL

from gateway import __version__
from gateway.backends.deadline import Deadline
from gateway.backends.server import Server
from gateway.config.backend import BackendTls
from gateway.exchange import Caller
from gateway.exchange.caller import GATEWAY_CALLER
from gateway.protocol import codec, errors
from gateway.protocol.errors import (
    BackendFailure,
    CredentialsRefused,
    Denied,
    Interrupted,
    LimitReached,
    Rejected,
    RpcError,
    SessionRefused,
    Unreachable,
)

# Below the 5 s of Node and uvicorn, so that a server does not close a connection just as it is reused.
_KEEP_ALIVE = 4.0
_MAX_REDIRECTS = 3
_MAX_ERROR_BODY = 2**20
_MAX_HEADER = 64 * 1024
_SESSION_REFUSAL = re.compile(
    rb"(invalid|unknown|expired|missing|valid|such|bad|stale)[ _-](mcp[ _-])?session|not initiali[sz]ed"
    rb"|session.{0,60}(not[ _]found|invalid|expired|unknown|terminated|closed|required|not exist|gone)",
    re.IGNORECASE,
)
# A modern server gives these a 4xx status even when a tool raised them.
_CODES_OF_A_TOOL = (errors.INVALID_PARAMS, errors.INTERNAL_ERROR, errors.MISSING_CAPABILITY)


class NoConnection(Unreachable):
    """Nothing answers at the address."""


class SessionLost(Interrupted):
    """The server says that the session is gone, in a way that does not prove that nothing ran."""


def _probing_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A stream may be silent for hours, and only TCP can find out that its other end has vanished."""
    opened = socket.socket(*address[:3])
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
    return opened


def tls_context(settings: BackendTls | None) -> ssl.SSLContext | bool:
    """True stands for the system's authorities."""
    if settings is None:
        return True
    context = ssl.create_default_context(cafile=settings.ca)
    if settings.cert:
        context.load_cert_chain(settings.cert, settings.key)
    return context


class Endpoint:
    def __init__(self, server: Server) -> None:
        settings = server.settings
        assert settings.url
        self.server = server
        self.url = URL(settings.url)
        self.tls = tls_context(settings.tls)
        """A reload replaces it, for the sake of renewed files."""
        self._fixed = {
            "user-agent": f"eragate/{__version__}",
            "accept-encoding": "identity",
            **{name.lower(): value for name, value in settings.headers.items()},
        }
        self._relays_credentials = "authorization" not in self._fixed and not self.url.user
        self.forwarded_headers = {name.lower() for name in settings.forward_headers} - self._fixed.keys()
        if self._relays_credentials:
            self.forwarded_headers.add("authorization")
        self._has_answered = False
        self._http: aiohttp.ClientSession | None = None

    def _client(self) -> aiohttp.ClientSession:
        if self._http is None or self._http.closed:
            self.server.require_open()
            self._http = aiohttp.ClientSession(
                # The limits on calls and streams bound the connections; a queue here would only hide them.
                connector=aiohttp.TCPConnector(
                    limit=0, keepalive_timeout=_KEEP_ALIVE, socket_factory=_probing_socket
                ),
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(total=None, connect=self.server.settings.connect_timeout),
                max_field_size=_MAX_HEADER,
            )
        return self._http

    async def request(
        self,
        method: str,
        caller: Caller,
        headers: Mapping[str, str],
        body: bytes | None = None,
        url: URL | None = None,
    ) -> aiohttp.ClientResponse:
        """The response, of any status but a redirect. Headers are built from nothing, by allow-list."""
        headers = {**self._fixed, **headers}
        for name, value in caller.identity.headers.items():
            if name in self.forwarded_headers:
                headers[name] = value
        target = url or self.url
        for _ in range(_MAX_REDIRECTS + 1):
            try:
                response = await self._client().request(
                    method, target, headers=headers, data=body, allow_redirects=False, ssl=self.tls
                )
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
                raise self._unreachable(error) from None
            except aiohttp.ClientError:
                raise self._dropped() from None
            self._has_answered = True
            if not 300 <= response.status < 400:
                # Any other redirect may be meant for this one caller or request.
                if target is not self.url and str(target).rstrip("/") == str(self.url).rstrip("/"):
                    self.url = target
                return response
            response.release()
            target = self._redirected(target, response)
        raise Unreachable(f"{self.server} redirects in a loop")

    def _dropped(self) -> Interrupted:
        # TLS 1.3 refuses a client's certificate only after the handshake, and often without a word.
        may_want_certificate = self.url.scheme == "https" and not self._has_answered
        hint = f" (it may want a certificate, backends.{self.server.name}.tls.cert)"
        return self.server.interrupted(f"dropped the connection{hint if may_want_certificate else ''}")

    def _unreachable(self, error: OSError) -> NoConnection:
        if isinstance(error, TimeoutError):
            reason = f"no connection within backends.{self.server.name}.connect_timeout"
        elif isinstance(error, aiohttp.ClientSSLError):
            cause = getattr(error.__cause__, "verify_message", None) or getattr(error.__cause__, "reason", "")
            reason = f"the TLS handshake failed: {cause} (backends.{self.server.name}.tls)"
        elif isinstance(error, aiohttp.ClientConnectorDNSError | socket.gaierror):
            reason = "its host name does not resolve"
        else:
            reason = os.strerror(error.errno).lower() if error.errno else "the connection failed"
        return NoConnection(f"{self.server} cannot be reached: {reason}")

    def _redirected(self, source: URL, response: aiohttp.ClientResponse) -> URL:
        keeps_request = response.status in (307, 308) or response.method == "GET"
        target = self.same_origin(source, response.headers.get("Location", "")) if keeps_request else None
        if target is None:
            raise BackendFailure(
                f"{self.server} answered with a redirect (HTTP {response.status}) that the gateway does "
                f"not follow; set backends.{self.server.name}.url to the final address"
            )
        return target

    @staticmethod
    def same_origin(base: URL, reference: str) -> URL | None:
        """Resolves a reference, unless it leads elsewhere. A server behind TLS may say http:// of itself."""
        try:
            target = base.join(URL(reference))
        except ValueError:
            return None
        same_port = target.port == base.port or (target.is_default_port() and base.is_default_port())
        if target.host != base.host or not same_port or (target.scheme, base.scheme) == ("https", "http"):
            return None
        return base.join(target.relative())

    async def failure(
        self,
        response: aiohttp.ClientResponse,
        caller: Caller,
        *,
        request_id: bytes = b"",
        in_session: bool = False,
    ) -> RpcError:
        """What a response that is not 2xx means."""
        status, challenge = response.status, response.headers.get("WWW-Authenticate")
        body = await read_start(response, _MAX_ERROR_BODY)
        error, is_answer = _json_rpc_error(body, request_id)
        about_session = _SESSION_REFUSAL.search(body) or (status in (404, 410) and not is_answer)
        if in_session and about_session and not challenge and status != 429:
            if status < 500:
                return SessionRefused(f"{self.server} refuses its own session (HTTP {status})")
            if not is_answer:
                return self.server.interrupted(f"lost its session (HTTP {status})", SessionLost)
        if status in (401, 403) or (challenge and status < 500):
            if caller.identity.relayed and self._relays_credentials:
                headers = {"WWW-Authenticate": challenge} if challenge else None
                return Denied(
                    f"{self.server} refused the request (HTTP {status})", status=status, headers=headers
                )
            return CredentialsRefused(
                f"{self.server} refused the gateway's credentials or host name (HTTP {status})"
            )
        if status == 429:
            wait = response.headers.get("Retry-After", "")
            seconds = int(wait) if wait.isdecimal() and len(wait) < 9 else 1
            return LimitReached(f"{self.server} is limiting requests", status=429, retry_after=seconds)
        # Some legacy servers echo the id as they turn away a modern request for having no session.
        if (
            error
            and is_answer
            and not (about_session and status == 400 and error.code not in _CODES_OF_A_TOOL)
        ):
            return error
        said = f": {error.message[:200]}" if error else ""
        if status >= 500:
            return self.server.interrupted(f"failed with HTTP {status}")
        rejection = Rejected(f"{self.server} rejected the request with HTTP {status}{said}")
        rejection.backend_status = status
        return rejection

    async def metadata(self, kind: str) -> bytes | None:
        """The server's well-known document of this kind, if it has one."""
        for path in dict.fromkeys((self.url.path.rstrip("/"), "")):
            url = self.url.with_path(f"/.well-known/{kind}{path}")
            with Deadline(self.server, "connect_timeout"):
                response = await self.request("GET", GATEWAY_CALLER, {"accept": "application/json"}, url=url)
            document = await read_start(response, _MAX_ERROR_BODY)
            if response.status == 200:
                return document
        return None

    async def check(self) -> None:
        """Raises Unreachable unless something listens. It sends nothing, so no server can mind."""
        try:
            async with asyncio.timeout(self.server.settings.connect_timeout):
                _, writer = await asyncio.open_connection(self.url.host, self.url.port)
        except OSError as error:
            raise self._unreachable(error) from None
        writer.close()

    async def close(self) -> None:
        if self._http:
            await self._http.close()


async def read_start(response: aiohttp.ClientResponse, limit: int) -> bytes:
    """Up to about `limit` bytes of a body that may be broken or endless."""
    body = bytearray()
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        async with response, asyncio.timeout(2):
            while len(body) < limit and (chunk := await response.content.readany()):
                body += chunk
    return bytes(body)


def _json_rpc_error(body: bytes, request_id: bytes) -> tuple[RpcError | None, bool]:
    """The error in a body, and whether it is the response to this request."""
    try:
        message = codec.fields(body) or {}
        if "error" not in message:
            return None, False
        return RpcError.from_json(codec.load(message["error"])), bytes(message.get("id", b"?")) == request_id
    except (ValueError, RecursionError):
        return None, False
