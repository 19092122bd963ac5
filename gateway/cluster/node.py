"""This process, as the others see it."""

import secrets
import sqlite3
from collections.abc import Awaitable, Callable
from typing import Self

from aiohttp import web

from gateway.cluster.embedded import EmbeddedStore
from gateway.cluster.sealing import Sealer, load_secrets
from gateway.cluster.store import Store
from gateway.config import ConfigError, Settings
from gateway.protocol.errors import Unavailable

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


class Elsewhere(Unavailable):
    """Another process holds what the request is about. The HTTP frontend forwards it there."""

    outcome = "forwarded"

    def __init__(self, owner: str) -> None:
        super().__init__("Another process of the gateway holds what this request is about.")
        self.owner = owner


class Node:
    def __init__(self, sealer: Sealer, store: Store) -> None:
        self.sealer = sealer
        self.store = store
        self.shared = False
        self.address = secrets.token_urlsafe(9)

    @classmethod
    async def start(cls, settings: Settings, handle: Handler) -> Self:
        """Raises ConfigError. `handle` serves the requests that other processes forward."""
        try:
            if settings.state_dir:
                settings.state_dir.mkdir(0o700, parents=True, exist_ok=True)
            return cls(Sealer(load_secrets(settings)), EmbeddedStore(settings.state_dir))
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(f"state_dir: cannot use {settings.state_dir}: {error}") from None

    def owns(self, address: str) -> bool:
        """True for this process, False for one that is gone. Raises Elsewhere for any other."""
        return address == self.address

    async def forward(self, address: str, request: web.BaseRequest, body: bytes) -> web.StreamResponse | None:
        """None: the request provably did not arrive, and its owner now counts as gone."""
        return None

    async def close(self) -> None:
        await self.store.close()
