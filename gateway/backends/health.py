"""Fails calls fast while a server cannot be reached, and lets one at a time find out if it is back."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from gateway.backends.server import Server
from gateway.concurrency import Backoff, wait_for_event
from gateway.protocol.errors import RpcError, Unreachable
from gateway.telemetry import log

_PATIENCE = 1.0
"""How long a call waits for the next attempt, so that one just after a restart does not fail."""


class Health:
    def __init__(self, server: Server) -> None:
        self._server = server
        self.failure: Unreachable | None = None
        self.last_success = 0.0
        self._backoff = Backoff(0.05, 2)
        self._retry_at = 0.0
        self._trial: asyncio.Event | None = None

    def succeeded(self) -> None:
        self.last_success = time.monotonic()
        if self.failure:
            self.failure = None
            self._backoff.reset()
            log.info("backend_up", backend=self._server.name)

    def failed(self, error: Unreachable, took: float) -> None:
        now = time.monotonic()
        if not self.failure:
            log.error("backend_down", backend=self._server.name, error=error.message)
        self.failure = error.copy()
        if now >= self._retry_at:
            # A failure that was slow to show, such as a hang, is not worth meeting again at once.
            self._retry_at = now + self._backoff.next() + min(took, 10)

    async def admit(self, attempt: Callable[[], Awaitable[object]]) -> None:
        """Returns if the server is believed to be up, and raises the last failure if not."""
        if self._trial:
            await wait_for_event(self._trial, _PATIENCE)
        elif (wait := self._retry_at - time.monotonic()) <= _PATIENCE:
            self._trial = trial = asyncio.Event()
            try:
                await asyncio.sleep(max(wait, 0))
                self._retry_at = 0
                await attempt()
            except Unreachable:
                pass
            except RpcError:
                self.succeeded()  # whatever it was, the call will meet it by itself
            finally:
                self._trial = None
                trial.set()
        if self.failure:
            raise self.failure.copy()
