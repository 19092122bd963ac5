"""Rate and concurrency limits. With other processes they count in the store, and alone while it is down."""

import asyncio
import contextlib
import math
import time
from collections import Counter

from cachetools import LRUCache

from gateway.cluster import Elsewhere, Node
from gateway.concurrency import Tasks, wait_for_event
from gateway.config.policy import Rate
from gateway.exchange import Call, Handler, Result
from gateway.protocol import codec, names
from gateway.protocol.errors import LimitReached, Unavailable

_MAX_CALLERS = 100_000
_EPOCH = 10.0
"""A process that dies frees its share of a concurrency limit within two of these, in seconds."""
_FREE = {names.DISCOVER, names.LISTEN, names.SET_LEVEL, *names.LISTS, *names.TASK_METHODS}


def _is_notice(call: Call) -> bool:
    """A `tools/call` without an id is none: a lenient server would run it."""
    return call.is_notification and call.method.startswith("notifications/")


class Counts:
    """What the limits have counted, which a reload must not forget."""

    def __init__(self, node: Node, tasks: Tasks) -> None:
        self.node = node
        self.tasks = tasks
        self.requests: LRUCache[str, tuple[int, int]] = LRUCache(_MAX_CALLERS)
        """By caller: the latest window, and the highest count known for it."""
        self.running: Counter[str] = Counter()

    async def add(self, key: str, amount: int, ttl: float) -> int:
        """The fleet's count, or 0 if there is none to be had."""
        with contextlib.suppress(Unavailable):
            return await self.node.store.add(key, amount, ttl)
        return 0


class RateLimit:
    """Counts each caller's requests in windows of the clock, which every process agrees on without a word."""

    def __init__(self, rate: Rate, counts: Counts, inner: Handler) -> None:
        self._rate = rate
        self._counts = counts
        self._next = inner

    async def call(self, call: Call) -> Result:
        # In a conversation, the gateway itself makes the retries and holds the subscription.
        on_behalf = call.caller.conversation and (call.pinned_to or call.method == names.LISTEN)
        if on_behalf or _is_notice(call):
            return await self._next.call(call)
        identity, (limit, period) = call.caller.identity, self._rate
        caller = identity.verified or identity.key  # or changing a forwarded header would reset the count
        window, elapsed = divmod(time.time(), period)
        if await self._count(caller, int(window), 1) > limit:
            raise LimitReached(
                f"More than {limit} requests in {period:g}s from this caller (limits.rate)",
                status=429,
                retry_after=math.ceil(period - elapsed),
            )
        try:
            return await self._next.call(call)
        except Elsewhere:  # where it is counted again
            await self._count(caller, int(window), -1)
            raise

    async def _count(self, caller: str, window: int, amount: int) -> int:
        counts, (limit, period) = self._counts, self._rate
        latest, count = counts.requests.get(caller, (window, 0))
        count = count + amount if latest == window else amount
        counts.requests[caller] = window, count
        if counts.node.shared and (count <= limit or amount < 0):  # so a flood does not reach the store
            shared = await counts.add(f"rate:{codec.digest(caller)}:{window}", amount, 2 * period)
            if shared > limit:
                counts.requests[caller] = window, shared
            count = shared or count
        return count


class ConcurrencyLimit:
    """A running call is counted in this epoch and the next, so the counts of a dead process run out."""

    def __init__(self, backend: str, limit: int, counts: Counts, inner: Handler) -> None:
        self._backend = backend
        self._limit = limit
        self._counts = counts
        self._next = inner

    async def call(self, call: Call) -> Result:
        if call.method in _FREE or _is_notice(call):
            return await self._next.call(call)
        running = self._counts.running
        running[self._backend] += 1
        try:
            self._check(call, running[self._backend])
            return await (self._across_the_fleet(call) if self._counts.node.shared else self._next.call(call))
        finally:
            running[self._backend] -= 1

    def _check(self, call: Call, running: int) -> None:
        if running > self._limit:
            call.served.backend = name = self._backend
            raise LimitReached(
                f"Backend '{name}' is running {self._limit} calls already (backends.{name}.max_calls)",
                status=429,
            )

    async def _across_the_fleet(self, call: Call) -> Result:
        counted: asyncio.Future[int] = asyncio.Future()
        ended = asyncio.Event()
        # A task of its own, so that cancelling the call cannot leave a count half made.
        holding = self._counts.tasks.spawn(self._hold(counted, ended))
        try:
            self._check(call, await asyncio.shield(counted))
            return await self._next.call(call)
        finally:
            ended.set()
            await asyncio.wait([holding])

    async def _hold(self, counted: asyncio.Future[int], ended: asyncio.Event) -> None:
        held: set[int] = set()
        while not ended.is_set():
            now = int(time.time() / _EPOCH)
            held = {epoch for epoch in held if epoch >= now}
            due = sorted({now, now + 1} - held)
            totals = await self._add(due, 1)
            held.update(epoch for epoch, total in zip(due, totals, strict=True) if total)
            if not counted.done():
                counted.set_result(totals[0])
            await wait_for_event(ended, _EPOCH / 2)
        await self._add(sorted(held), -1)

    async def _add(self, epochs: list[int], amount: int) -> list[int]:
        keys = [f"calls:{self._backend}:{epoch}" for epoch in epochs]
        return await asyncio.gather(*(self._counts.add(key, amount, 3 * _EPOCH) for key in keys))
