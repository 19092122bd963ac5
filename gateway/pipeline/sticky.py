"""`sessions: sticky`: all of a caller's calls are one conversation, which one process of the fleet owns."""

import contextlib
import time
from dataclasses import dataclass, field

import msgspec

from gateway.cluster.claims import Claim, Claims
from gateway.concurrency import Shared
from gateway.exchange import Call, Conversation, Handler, Result
from gateway.protocol import codec
from gateway.protocol.errors import Unavailable

_CLAIM_LIFE = 120.0


@dataclass(slots=True)
class _Stay:
    claim: Claim
    keep_until: float
    conversation: Conversation = field(default_factory=Conversation)
    calls: int = 0


class Stays:
    """A caller has one owner for all sticky backends, so that a request which spans several has one too."""

    def __init__(self, claims: Claims) -> None:
        self._claims = claims
        self._stays: dict[str, _Stay] = {}
        self._arrivals: Shared[None] = Shared()

    async def run(self, handler: Handler, call: Call, idle_time: float) -> Result:
        """Raises Elsewhere if another process has this caller."""
        caller = call.caller.identity.key
        while (stay := self._stays.get(caller)) is None:
            await self._arrivals.run(caller, lambda: self._arrive(caller, idle_time))
        stay.calls += 1
        try:
            in_conversation = msgspec.structs.replace(call.caller, conversation=stay.conversation)
            return await handler.call(call.but(caller=in_conversation))
        finally:
            stay.calls -= 1
            stay.keep_until = max(stay.keep_until, time.monotonic() + idle_time)
            if not stay.calls and self._stays.get(caller) is not stay:
                stay.conversation.end()

    async def _arrive(self, caller: str, idle_time: float) -> None:
        async def nothing(_: bytes | None) -> bytes:
            return b"null"

        claim = await self._claims.take(
            f"sticky:{codec.digest(caller)}", _CLAIM_LIFE, lambda: self._drop(caller), nothing
        )
        self._stays[caller] = _Stay(claim, time.monotonic() + idle_time)

    def _drop(self, caller: str) -> None:
        """Calls under way keep the session until they end."""
        stay = self._stays.pop(caller, None)
        if stay and not stay.calls:
            stay.conversation.end()

    async def sweep(self, *, everyone: bool = False) -> None:
        for caller in list(self._stays):
            stay = self._stays.get(caller)
            if stay and (everyone or (not stay.calls and stay.keep_until < time.monotonic())):
                self._drop(caller)
                with contextlib.suppress(Unavailable):  # then the record expires
                    await self._claims.release(stay.claim, for_good=True)


class Sticky:
    def __init__(self, stays: Stays, idle_time: float, inner: Handler) -> None:
        self._stays = stays
        self._idle_time = idle_time
        self._next = inner

    async def call(self, call: Call) -> Result:
        if call.caller.conversation:
            return await self._next.call(call)
        return await self._stays.run(self._next, call, self._idle_time)
