"""This process, as the others see it."""

import asyncio
import secrets
import socket
import sqlite3
from typing import Self

from aiohttp import web
from yarl import URL

from gateway.cluster.embedded import EmbeddedStore
from gateway.cluster.forwarding import forward
from gateway.cluster.peers import Handler, Peers
from gateway.cluster.sealing import Sealer, load_secrets
from gateway.cluster.store import Store
from gateway.config import ConfigError, Settings
from gateway.protocol.errors import Unavailable


class Elsewhere(Unavailable):
    """Another process holds what the request is about. The HTTP frontend forwards it there."""

    outcome = "forwarded"

    def __init__(self, owner: str) -> None:
        super().__init__("Another process of the gateway holds what this request is about.")
        self.owner = owner


class Node:
    def __init__(self, sealer: Sealer, store: Store, peers: Peers | None = None) -> None:
        self.sealer = sealer
        self.store = store
        self.shared = peers is not None
        self.address = secrets.token_urlsafe(9)
        self._peers = peers

    @classmethod
    async def start(cls, settings: Settings, handle: Handler, worker: int = 0) -> Self:
        """Raises ConfigError. `handle` serves the requests that other processes forward."""
        try:
            if settings.state_dir:
                settings.state_dir.mkdir(0o700, parents=True, exist_ok=True)
            sealer = Sealer(load_secrets(settings))
            store = await _open_store(settings)
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(f"state_dir: cannot use {settings.state_dir}: {error}") from None
        if not settings.store and settings.workers == 1:
            return cls(sealer, store)
        node = cls(sealer, store, peers := Peers(sealer, settings.limits, handle))
        try:
            host = settings.peers.host or await _address_towards(settings.store)
            node.address = await peers.listen(host, settings.peers.port and settings.peers.port + worker)
        except OSError as error:
            await store.close()
            raise ConfigError(f"peers: cannot listen (see peers.host and peers.port): {error}") from None
        return node

    def owns(self, address: str) -> bool:
        """True for this process, False for one that is gone. Raises Elsewhere for any other."""
        if address == self.address:
            return True
        if self._peers is None or self._peers.is_gone(address):
            return False
        raise Elsewhere(address)

    async def forward(self, address: str, request: web.BaseRequest, body: bytes) -> web.StreamResponse | None:
        """None: the request provably did not arrive, and its owner now counts as gone. Raises RpcError."""
        assert self._peers
        return await forward(self._peers, address, request, body)

    async def close(self) -> None:
        if self._peers:
            await self._peers.close()
        await self.store.close()


async def _open_store(settings: Settings) -> Store:
    if not settings.store:
        return EmbeddedStore(settings.state_dir, shared=settings.workers > 1)
    try:
        from gateway.cluster.valkey import ValkeyStore

        store = ValkeyStore(settings.store)
    except ImportError:
        raise ConfigError("'store' needs the redis package: install eragate with its extra [redis]") from None
    except ValueError:  # its message may quote the password
        raise ConfigError("store: expected a URL such as redis://:password@host:6379/0") from None
    await store.connect()
    return store


async def _address_towards(store: str | None) -> str:
    """The address from which this host reaches the store: replicas share that network, if any."""
    if not store:
        return "127.0.0.1"
    url = URL(store)
    found = await asyncio.get_running_loop().getaddrinfo(url.host, url.port or 6379, type=socket.SOCK_DGRAM)
    family, kind, _, _, target = min(found, key=lambda each: each[0])  # IPv4 first
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # only picks a route; nothing is sent
        return str(probe.getsockname()[0])
