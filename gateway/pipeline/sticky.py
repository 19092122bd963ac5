"""`sessions: sticky`: all of a caller's calls are one conversation, which one process of the fleet owns."""

import contextlib
import time

from gateway.cluster.claims import Claim, Claims
from gateway.concurrency import Shared
from gateway.exchange import Call, Conversation, Handler, Result
from gateway.pipeline.stay import Stay
from gateway.protocol import codec
from gateway.protocol.errors import Unavailable

_CLAIM_LIFE = 120.0


class Stays:
    """A caller has one owner for all sticky backends, so that a request which spans several has one too."""

    def __init__(self, claims: Claims) -> None:
        self._claims = claims
        self._stays: dict[str, tuple[Stay, Claim]] = {}
        self._arrivals: Shared[None] = Shared()

    async def run(self, handler: Handler, call: Call, idle_time: float) -> Result:
        """Raises Elsewhere if another process has this caller."""
        caller = call.caller.identity.key
        while caller not in self._stays:
            await self._arrivals.run(caller, lambda: self._arrive(caller, idle_time))
        stay, _ = self._stays[caller]
        return await stay.run(handler, call, idle_time)

    async def _arrive(self, caller: str, idle_time: float) -> None:
        async def nothing(_: bytes | None) -> bytes:
            return b"null"

        claim = await self._claims.take(
            f"sticky:{codec.digest(caller)}", _CLAIM_LIFE, lambda: self._drop(caller), nothing
        )
        self._stays[caller] = Stay(Conversation(), time.monotonic() + idle_time), claim

    def _drop(self, caller: str) -> None:
        if caller in self._stays:
            stay, _ = self._stays.pop(caller)
            stay.leave()

    async def sweep(self, *, everyone: bool = False) -> None:
        for caller, (stay, claim) in list(self._stays.items()):
            if self._stays.get(caller) == (stay, claim) and (everyone or stay.has_expired):
                self._drop(caller)
                with contextlib.suppress(Unavailable):  # then the record expires
                    await self._claims.release(claim, for_good=True)


class Sticky:
    def __init__(self, stays: Stays, idle_time: float, inner: Handler) -> None:
        self._stays = stays
        self._idle_time = idle_time
        self._next = inner

    async def call(self, call: Call) -> Result:
        if call.caller.conversation:
            return await self._next.call(call)
        return await self._stays.run(self._next, call, self._idle_time)
