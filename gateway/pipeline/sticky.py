"""`sessions: sticky`: all of a caller's calls are one conversation, which one process of the fleet owns."""

import contextlib
import time
from dataclasses import dataclass, field

import msgspec

from gateway.cluster import Node
from gateway.concurrency import Shared
from gateway.exchange import Call, Conversation, Handler, Result
from gateway.protocol import codec
from gateway.protocol.errors import Unavailable


@dataclass(slots=True)
class _Stay:
    conversation: Conversation = field(default_factory=Conversation)
    calls: int = 0
    last_used: float = field(default_factory=time.monotonic)
    claimed_at: float = field(default_factory=time.monotonic)


class Sticky:
    def __init__(self, backend: str, inner: Handler, node: Node, idle_time: float) -> None:
        self._backend = backend
        self._next = inner
        self._node = node
        self._idle_time = idle_time
        self._stays: dict[str, _Stay] = {}
        self._claims: Shared[_Stay] = Shared()

    async def call(self, call: Call) -> Result:
        if call.caller.conversation:
            return await self._next.call(call)
        caller = call.caller.identity.key
        stay = self._stays.get(caller) or await self._claims.run(caller, lambda: self._claim(caller))
        stay.calls += 1
        try:
            in_conversation = msgspec.structs.replace(call.caller, conversation=stay.conversation)
            return await self._next.call(call.but(caller=in_conversation))
        finally:
            stay.calls -= 1
            stay.last_used = time.monotonic()

    def _key(self, caller: str) -> str:
        return f"sticky:{self._backend}:{caller}"

    @property
    def _record(self) -> bytes:
        return codec.encode({"version": 1, "owner": self._node.address})

    async def _claim(self, caller: str) -> _Stay:
        """Raises Elsewhere if another process has this caller's session."""
        store, key = self._node.store, self._key(caller)
        while True:
            if stored := await store.get(key):
                self._node.owns(codec.load(stored)["owner"])
            if await store.swap(key, stored, self._record, self._idle_time * 2):
                return self._stays.setdefault(caller, _Stay())

    async def sweep(self) -> None:
        now = time.monotonic()
        for caller, stay in list(self._stays.items()):
            if not stay.calls and now - stay.last_used > self._idle_time:
                await self._leave(caller)
            elif now - stay.claimed_at > self._idle_time / 2:
                with contextlib.suppress(Unavailable):
                    await self._node.store.put(self._key(caller), self._record, self._idle_time * 2)
                    stay.claimed_at = now

    async def _leave(self, caller: str) -> None:
        if stay := self._stays.pop(caller, None):
            stay.conversation.end()
            with contextlib.suppress(Unavailable):  # then the record expires
                await self._node.store.swap(self._key(caller), self._record, None, 0)

    async def close(self) -> None:
        for caller in list(self._stays):
            await self._leave(caller)
