"""Finds a request's session. A record in the store names its owner, and lets it outlive that owner."""

import contextlib
import time

import msgspec

from gateway.concurrency import Shared
from gateway.exchange import Call, Client, Identity
from gateway.frontends.front import Front, NotFound
from gateway.frontends.legacy.questions import Questions
from gateway.frontends.legacy.session import Session
from gateway.frontends.legacy.watching import watch_resource
from gateway.frontends.visit import Visit
from gateway.protocol import codec, headers, names, revisions
from gateway.protocol.errors import BadRequest, Unavailable

_MAX_ID_LENGTH = 64


class NoSession(NotFound):
    def __init__(self) -> None:
        super().__init__("The session is unknown or has expired (limits.session_idle); send initialize again")


class _Record(msgspec.Struct):
    version: int
    owner: str
    """Empty once the owner has let go."""
    route: str
    caller: str
    revision: str
    client_info: codec.Raw
    capabilities: codec.Raw
    task_support: str
    log_level: str | None
    subscriptions: list[str]


class Sessions:
    def __init__(self, front: Front) -> None:
        self._front = front
        self.questions = Questions(front)
        self._live: dict[str, Session] = {}
        self._saved_at: dict[str, float] = {}
        """For each session that has a record. One on a pipe has none, as it ends with the pipe."""
        self._takeovers: Shared[Session] = Shared()

    def begin(self, id: str, route: str, identity: Identity, client: Client) -> Session:
        session = Session(id, route, identity, client, self.questions)
        self._front.sessions.take(session, identity.key)
        self._live[id] = session
        return session

    def get(self, id: str) -> Session | None:
        return self._live.get(id)

    async def of(self, visit: Visit) -> Session:
        """Raises Elsewhere if another process owns it."""
        id = visit.session_id
        if id is None:
            raise BadRequest(f"The request has neither an {headers.SESSION} header nor a version in '_meta'")
        session = self._live.get(id)
        if session is None:
            if visit.headers is None:
                raise BadRequest("The request has no version in '_meta', and no initialize came before it")
            session = await self._takeovers.run((id, visit.identity.key), lambda: self._take_over(id, visit))
        await self.admit(session, visit)
        return session

    async def admit(self, session: Session, visit: Visit) -> None:
        """A session id is no proof: the request must come from the session's caller."""
        if session.route != visit.route.name or session.id != visit.session_id:
            raise NoSession
        is_new_token = visit.identity.key != session.identity.key
        if is_new_token:
            if not visit.identity.relayed:
                raise NoSession
            caller = msgspec.structs.replace(session.caller, identity=visit.identity)
            await visit.route.handler.call(Call(names.DISCOVER, {}, caller, fresh=True))
        session.identity, session.last_active = visit.identity, time.monotonic()
        if is_new_token:
            await self.save_changes(session)

    async def _take_over(self, id: str, visit: Visit) -> Session:
        node = self._front.node
        if len(id) > _MAX_ID_LENGTH or not id.isascii():
            raise NoSession
        while id not in self._live:
            stored = await node.store.get(_key(id))
            if stored is None:
                raise NoSession
            record = msgspec.json.decode(stored, type=_Record)
            if record.route != visit.route.name or not (
                record.caller == visit.identity.key or visit.identity.relayed
            ):
                raise NoSession
            if record.owner:
                node.owns(record.owner)
            record.owner = node.address
            if (
                await node.store.swap(_key(id), stored, codec.encode(record), self._ttl)
                and id not in self._live
            ):
                self._revive(id, record, visit.identity)
        return self._live[id]

    def _revive(self, id: str, record: _Record, identity: Identity) -> None:
        """The backend's session was lost with the old owner, so a backend judges the token afresh."""
        revision = revisions.LEGACY[record.revision]
        client = Client.describe(revision, bytes(record.client_info), bytes(record.capabilities))
        session = self.begin(id, record.route, identity, client)
        session.log_level, session.task_support, session.is_initialized = (
            record.log_level,
            record.task_support,
            True,
        )
        self._saved_at[id] = time.monotonic()
        for uri in record.subscriptions:
            watch_resource(self._front, session, uri)

    @property
    def _ttl(self) -> float:
        """Records are refreshed at each quarter of the idle time, so one must outlast it by that much."""
        return self._front.limits.session_idle * 1.25

    async def save(self, session: Session, owner: str | None = None) -> None:
        client = session.client
        record = _Record(
            version=1,
            owner=self._front.node.address if owner is None else owner,
            route=session.route,
            caller=session.identity.key,
            revision=client.revision.name,
            client_info=client.info,
            capabilities=client.capabilities_json,
            task_support=session.task_support,
            log_level=session.log_level,
            subscriptions=list(session.subscriptions),
        )
        await self._front.node.store.put(_key(session.id), codec.encode(record), self._ttl)
        if not session.is_closed:
            self._saved_at[session.id] = time.monotonic()

    async def save_changes(self, session: Session) -> None:
        """If the store is down the session goes on here, and `sweep` saves it later."""
        if session.id in self._saved_at:
            self._saved_at[session.id] = float("-inf")
            with contextlib.suppress(Unavailable):
                await self.save(session)

    def drop(self, session: Session) -> bool:
        """Forgets the session here. Whether it has a record."""
        session.close()
        self._front.sessions.release(session)
        if self._live.get(session.id) is not session:
            return False
        del self._live[session.id]
        return self._saved_at.pop(session.id, None) is not None

    async def end(self, session: Session) -> None:
        session.abort(NotFound("The session has ended"))
        if self.drop(session):
            await self._front.node.store.delete(_key(session.id))

    async def sweep(self) -> None:
        idle_time, now = self._front.limits.session_idle, time.monotonic()
        for id in list(self._saved_at):
            if (session := self._live.get(id)) is None:
                continue
            if session.is_working:
                session.last_active = now
            with contextlib.suppress(Unavailable):
                if now - session.last_active > idle_time or session.route not in self._front.routes:
                    await self.end(session)
                elif session.last_active - self._saved_at[id] > idle_time / 4:
                    await self.save(session)

    async def hand_over(self) -> None:
        """Leaves each session to the next process that gets a request for it. Calls under way finish here."""
        for id in list(self._saved_at):
            if session := self._live.get(id):
                with contextlib.suppress(Unavailable):
                    await self.save(session, owner="")
                    self.drop(session)


def _key(id: str) -> str:
    return f"session:{id}"
