"""The set of backends, as reloads change it."""

import asyncio
import contextlib
import ssl
from collections.abc import Iterator
from typing import TYPE_CHECKING

from gateway.app.upstream import Commons, Upstream
from gateway.backends.transports.endpoint import Endpoint, tls_context
from gateway.cluster import Node
from gateway.concurrency import Tasks
from gateway.config import ConfigError, Limits, Settings
from gateway.pipeline.cache import Memory
from gateway.pipeline.sticky import Stays
from gateway.protocol import codec, names
from gateway.protocol.errors import Unavailable

if TYPE_CHECKING:
    from gateway.telemetry.tracing import Tracer

_ANNOUNCE_PAUSE = 0.05
_RETIREMENT_POLL = 0.1


class Upstreams:
    def __init__(self, node: Node, limits: Limits, tracer: "Tracer | None") -> None:
        self.current: dict[str, Upstream] = {}
        self.memory = Memory(limits.cache_size)
        self.stays = Stays(node.claims)
        self._node = node
        self._commons = Commons(node, limits, self.stays, tracer, self._announce)
        self._retiring: set[Upstream] = set()
        self._renewed_tls: dict[Endpoint, ssl.SSLContext | bool] = {}
        self._unannounced: set[tuple[str, str]] = set()
        self._tasks = Tasks()
        node.store.subscribe(self._heard, on_gap=self._forget_all)

    def plan(self, settings: Settings) -> dict[str, Upstream]:
        """The backends for these settings. Nothing changes or starts until `switch_to`."""
        planned, self._renewed_tls = {}, {}
        for name, backend in settings.backends.items():
            kept = self.current.get(name)
            try:
                if kept and kept.settings.same_server_as(backend):
                    planned[name] = kept
                    if kept.backend.endpoint:
                        self._renewed_tls[kept.backend.endpoint] = tls_context(backend.tls)
                else:
                    planned[name] = Upstream(name, backend, self.memory, self._commons)
            except ValueError as error:  # the files have changed since the settings were read
                raise ConfigError(f"backends.{name}.tls: {error}") from None
        return planned

    def memory_for(self, limits: Limits) -> Memory:
        return self.memory if self.memory.maxsize == limits.cache_size else Memory(limits.cache_size)

    def switch_to(self, planned: dict[str, Upstream], memory: Memory) -> None:
        before, self.current = set(self.current.values()), planned
        self.memory = memory
        for endpoint, context in self._renewed_tls.items():
            endpoint.tls = context
        for upstream in planned.values():
            upstream.cache.memory = self.memory
            if upstream not in before:
                upstream.backend.start()
        for upstream in before.difference(planned.values()):
            upstream.successor = planned.get(upstream.name)
            self._retiring.add(upstream)
            self._tasks.spawn(self._retire(upstream))

    async def _retire(self, upstream: Upstream) -> None:
        """Its calls finish first. Its listeners are told to listen anew, and so find its successor."""
        while upstream.running:
            upstream.subscriptions.end_all()
            await asyncio.sleep(_RETIREMENT_POLL)
        await upstream.close()
        self._retiring.remove(upstream)

    def _announce(self, backend: str, notification: str) -> None:
        if self._node.shared:
            if not self._unannounced:
                self._tasks.spawn(self._publish())
            self._unannounced.add((backend, notification))

    async def _publish(self) -> None:
        """A burst of changes costs the fleet one message."""
        await asyncio.sleep(_ANNOUNCE_PAUSE)
        changes, self._unannounced = self._unannounced, set()
        with contextlib.suppress(Unavailable):  # then the others' entries last until their TTL
            await self._node.store.publish(codec.encode({"version": 1, "changes": list(changes)}))

    def _heard(self, message: bytes) -> None:
        for backend, notification in codec.load(message).get("changes", ()):
            if backend in self.current and notification in names.OUTDATES:
                self.current[backend].invalidate(notification)

    def _forget_all(self) -> None:
        for upstream in self.current.values():
            for notification in names.OUTDATES:
                upstream.invalidate(notification)

    def sessions(self) -> Iterator[tuple[tuple[str, ...], float]]:
        for name, upstream in self.current.items():
            yield from (((name, state), count) for state, count in upstream.backend.census().items())

    def health(self) -> Iterator[tuple[tuple[str, ...], float]]:
        return (((name,), not upstream.backend.health.failure) for name, upstream in self.current.items())

    async def sweep(self) -> None:
        self.memory.expire()
        await self.stays.sweep()

    async def close(self) -> None:
        await self.stays.sweep(everyone=True)
        await self._tasks.close()
        await asyncio.gather(*(upstream.close() for upstream in (*self.current.values(), *self._retiring)))
