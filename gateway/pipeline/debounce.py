"""Tames `list_changed`. Some servers send one for every listing, which makes their clients list again."""

import asyncio
from collections.abc import Awaitable, Callable

from gateway.concurrency import Tasks
from gateway.exchange import Notification

_SHORTEST_PAUSE = 0.25
_LONGEST_PAUSE = 30.0


class Debouncer:
    """Passes on the first notification of a burst at once, and later ones only if the list really differs."""

    def __init__(
        self, fingerprint: Callable[[], Awaitable[int]], deliver: Callable[[Notification], None], tasks: Tasks
    ) -> None:
        self._fingerprint = fingerprint
        self._deliver = deliver
        self._tasks = tasks
        self._in_burst = False
        self._held: Notification | None = None

    def offer(self, notification: Notification) -> None:
        if self._in_burst:
            self._held = notification
            return
        self._in_burst = True
        self._deliver(notification)
        self._tasks.spawn(self._sit_out_burst())

    async def _sit_out_burst(self) -> None:
        pause, known = _SHORTEST_PAUSE, None
        try:
            while True:
                await asyncio.sleep(pause)
                held, self._held = self._held, None
                if held is None:
                    return
                current = await self._fingerprint()
                if current == known:
                    pause = min(pause * 2, _LONGEST_PAUSE)
                else:
                    pause, known = _SHORTEST_PAUSE, current
                    self._deliver(held)
        finally:
            self._in_burst = False
