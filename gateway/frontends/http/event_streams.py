"""HTTP+SSE: a GET opens a pipe, and its first event says where to POST."""

import asyncio
import secrets

import msgspec

from gateway.frontends.dispatch import Dispatcher
from gateway.frontends.front import Stopping
from gateway.frontends.http.outlet import HttpOutlet
from gateway.frontends.legacy.sessions import NoSession
from gateway.frontends.pipe import Pipe, PipeStream
from gateway.frontends.visit import ACCEPTED, Reply, Visit
from gateway.protocol.deprecations import HTTP_SSE
from gateway.protocol.errors import Denied
from gateway.telemetry import metrics

PARAMETER = "sessionId"
_PURPOSE = "pipe/1"
_LAST_REPLIES = 0.1


class EventStreams:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._pipes: dict[str, Pipe] = {}

    async def hold(self, visit: Visit, outlet: HttpOutlet, path: str) -> Reply:
        front = self._dispatcher.front
        front.admit_new_work()
        id = front.node.sealer.seal(_PURPOSE, f"{secrets.token_hex(8)} {front.node.address}".encode())
        pipe = Pipe(
            self._dispatcher, msgspec.structs.replace(visit, transport="sse", session_id=id, headers=None)
        )
        try:
            with PipeStream(front.streams, visit.identity) as pipe.stream:
                pipe.stream.end_with_token(visit.identity)
                self._pipes[id] = pipe
                metrics.DEPRECATED_USES.labels(HTTP_SSE.name, visit.route.backend).inc()
                outlet.write(f"event: endpoint\ndata: {path}?{PARAMETER}={id}\n\n".encode())
                await asyncio.Future()
        except (Stopping, Denied):  # the end of the stream says it
            pass
        finally:
            self._pipes.pop(id, None)
            await pipe.close(_LAST_REPLIES)
        return Reply()

    async def post(self, visit: Visit, id: str, body: bytes) -> Reply:
        front, sessions = self._dispatcher.front, self._dispatcher.legacy.sessions
        pipe = self._pipes.get(id)
        if pipe is None and (opened := front.node.sealer.open(_PURPOSE, id)):
            front.node.owns(opened.decode().partition(" ")[2])
        if pipe is None or pipe.visit.route.name != visit.route.name:
            raise NoSession
        visit = msgspec.structs.replace(
            pipe.visit, route=visit.route, identity=visit.identity, reply_headers={}
        )
        warnings = None
        if session := sessions.get(id):
            await sessions.admit(session, visit)
            warnings = front.retirements.headers.get(session.client.revision.name)
        elif visit.identity.key != pipe.visit.identity.key:
            raise NoSession
        if pipe.stream:
            pipe.stream.end_with_token(visit.identity)
        pipe.receive(visit, self._dispatcher.parse(body))
        return Reply((), ACCEPTED.status, warnings)
