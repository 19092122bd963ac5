"""One short visit to a server per revision, over the gateway's own transports, with an eye on the wire."""

import contextlib
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from multidict import CIMultiDictProxy
from yarl import URL

from gateway import __version__
from gateway.backends.connection import NO_HEADERS, Connection, Job
from gateway.backends.legacy.handshake import ping, transport_for
from gateway.backends.legacy.session import Session
from gateway.backends.modern.channel import Channel
from gateway.backends.server import Server
from gateway.backends.transports.endpoint import Endpoint
from gateway.backends.transports.stdio import Stdio
from gateway.backends.transports.wire import Response
from gateway.exchange import ANONYMOUS, Call, Caller, Client
from gateway.protocol import codec, jsonrpc, names, revisions
from gateway.protocol.codec import Fields
from gateway.protocol.errors import RpcError, TimedOut

_INFO = codec.encode({"name": "eragate-probe", "version": __version__})
PROBE = Caller(ANONYMOUS, Client.describe(revisions.LATEST_MODERN, _INFO, b"{}"))


@dataclass(slots=True)
class Sighting:
    """One HTTP response."""

    verb: str
    method: str | None
    status: int
    headers: CIMultiDictProxy[str]


class WatchedEndpoint(Endpoint):
    def __init__(self, server: Server) -> None:
        super().__init__(server)
        self.seen: list[Sighting] = []

    async def request(
        self,
        method: str,
        caller: Caller,
        headers: Mapping[str, str],
        body: bytes | None = None,
        url: URL | None = None,
    ) -> Response:
        response = await super().request(method, caller, headers, body, url)
        sent = codec.text((codec.fields(body) or {}).get("method"))
        self.seen.append(Sighting(method, sent, response.status, response.headers))
        return response

    def last(self, verb: str, method: str | None = None) -> Sighting | None:
        return next((s for s in reversed(self.seen) if (s.verb, s.method) == (verb, method)), None)


@dataclass
class Visit:
    """A connection, and the server's answer to its first request: a `greeting`, or an `error`."""

    connection: Connection
    greeting: Fields = field(default_factory=dict)
    error: RpcError | None = None

    async def request(self, method: str, params: dict[str, Any], patience: str = "startup_timeout") -> Fields:
        connection = self.connection
        with Job(connection, Call(method, {}, PROBE), patience) as job:
            if isinstance(connection, Channel):
                return await connection.exchange(job, method, params, with_tasks=False)
            return await connection.request(job, method, params)

    @property
    def process(self) -> Stdio | None:
        transport = self.connection.transport
        return transport if isinstance(transport, Stdio) else None

    async def aclose(self) -> None:
        await self.connection.close()


@contextlib.asynccontextmanager
async def modern(server: Server, endpoint: Endpoint | None) -> AsyncIterator[Visit]:
    visit = Visit(Channel(server, endpoint, PROBE))
    async with contextlib.aclosing(visit):
        try:
            await visit.connection.transport.open()
            visit.greeting = await visit.request(names.DISCOVER, {}, "probe_timeout")
        except RpcError as error:
            visit.error = error
        yield visit


@contextlib.asynccontextmanager
async def legacy(
    server: Server, endpoint: Endpoint | None, offer: str, uses_sse: bool
) -> AsyncIterator[Visit]:
    session = Session(server, PROBE, lambda *_: False)
    session.transport = transport = transport_for(session, endpoint, uses_sse)
    visit = Visit(session)
    introduction = {"protocolVersion": offer, "capabilities": {}, "clientInfo": PROBE.client.info}
    async with contextlib.aclosing(visit):
        try:
            with Job(session, Call("initialize", {}, PROBE), "startup_timeout") as job:
                await transport.open()
                visit.greeting = await session.request(job, "initialize", introduction)
                if (agreed := codec.text(visit.greeting.get("protocolVersion"))) in revisions.LEGACY:
                    transport.begin_session(agreed)
                    await transport.send(jsonrpc.notification(names.INITIALIZED), PROBE, NO_HEADERS, None)
                    await ping(session, job)
        except RpcError as error:
            visit.error = error
        yield visit


def reason(server: Server, error: RpcError) -> str:
    """An error in the probe's words: the transports' own are for the operator of a gateway."""
    if type(error) is RpcError:
        return f"answered error {error.code}: {error.message[:200]}"
    if isinstance(error, TimedOut):
        return "did not answer in time"
    return server.reason(error).replace(f"backends.{server.name}.", "")
