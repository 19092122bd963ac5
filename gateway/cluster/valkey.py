"""The store of a fleet: Valkey or Redis."""

import asyncio
import math
import re
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis

from gateway.cluster.store import FORMAT, Store
from gateway.concurrency import Backoff, Tasks

_PREFIX = f"eragate:{FORMAT}:"
_TIMEOUT = 2.0
_CONNECTIONS = 32
_FAILURES = (RedisError, OSError)
# An argument is empty for "no record", and otherwise the value after one more byte.
_SWAP = """
local held = redis.call('GET', KEYS[1])
if (held and '=' .. held or '') ~= ARGV[1] then return 0 end
if ARGV[2] == '' then redis.call('DEL', KEYS[1])
else redis.call('SET', KEYS[1], string.sub(ARGV[2], 2), 'PX', ARGV[3]) end
return 1"""
_ADD = """
local total = redis.call('INCRBY', KEYS[1], ARGV[1])
if redis.call('PTTL', KEYS[1]) < 0 then redis.call('PEXPIRE', KEYS[1], ARGV[2]) end
return total"""


class ValkeyStore(Store):
    """No command is sent twice. While the subscription is broken, operations fail without waiting."""

    def __init__(self, url: str) -> None:
        super().__init__()
        # redis applies `socket_timeout` by `wait_for`, which can swallow a cancellation before Python 3.12.
        pool = BlockingConnectionPool.from_url(
            url, max_connections=_CONNECTIONS, protocol=2, socket_timeout=None
        )
        self._redis = Redis.from_pool(pool)
        # Unlike keys, channels are common to all databases of a server.
        self._channel = f"{_PREFIX}messages:{pool.connection_kwargs.get('db', 0)}"
        self._sender = uuid.uuid4().bytes
        self._outage: Exception | None = None
        self._tried = asyncio.Event()
        self._tasks = Tasks()

    async def connect(self) -> None:
        """Returns after the first attempt: a gateway starts without its store, and keeps trying."""
        self._tasks.spawn(self._stay_subscribed())
        await self._tried.wait()

    async def get(self, key: str) -> bytes | None:
        value: bytes | None = await self._run(self._redis.get, _PREFIX + key)
        return value

    async def put(self, key: str, value: bytes, ttl: float) -> None:
        await self._run(self._redis.set, _PREFIX + key, value, px=_milliseconds(ttl))

    async def delete(self, key: str) -> None:
        await self._run(self._redis.delete, _PREFIX + key)

    async def swap(self, key: str, expected: bytes | None, value: bytes | None, ttl: float) -> bool:
        old, new = (b"" if each is None else b"=" + each for each in (expected, value))
        return bool(await self._run(self._redis.eval, _SWAP, 1, _PREFIX + key, old, new, _milliseconds(ttl)))

    async def add(self, key: str, amount: int, ttl: float) -> int:
        return int(await self._run(self._redis.eval, _ADD, 1, _PREFIX + key, amount, _milliseconds(ttl)))

    async def scan(self, prefix: str) -> dict[str, bytes]:
        pattern = re.sub(r"[*?\[\]\\]", r"\\\g<0>", _PREFIX + prefix) + "*"
        records, cursor = {}, None
        while cursor != 0:
            cursor, keys = await self._run(self._redis.scan, cursor or 0, pattern, count=1000)
            values = await self._run(self._redis.mget, keys) if keys else []
            for key, value in zip(keys, values, strict=True):
                if value is not None:
                    records[key.decode().removeprefix(_PREFIX)] = value
        return records

    async def publish(self, message: bytes) -> None:
        await self._run(self._redis.publish, self._channel, self._sender + message)

    async def close(self) -> None:
        await self._tasks.close()
        await self._redis.aclose()

    async def _run(self, command: Callable[..., Awaitable[Any]], *args: Any, **options: Any) -> Any:
        with self._operation(*_FAILURES):
            if self._outage:
                raise ConnectionError(self._outage)
            async with asyncio.timeout(_TIMEOUT):
                return await command(*args, **options)

    async def _stay_subscribed(self) -> None:
        backoff = Backoff(0.05, 1)
        while True:
            try:
                await self._listen(backoff)
            except _FAILURES as failure:
                self._outage = failure
                self._note_health(failure)
                self._tried.set()
            await asyncio.sleep(backoff.next())

    async def _listen(self, backoff: Backoff) -> None:
        async with self._redis.pubsub() as subscription, asyncio.timeout(2 * _TIMEOUT) as silence:
            await subscription.subscribe(self._channel)
            while True:
                event = await subscription.get_message(timeout=_TIMEOUT)
                if event is None:
                    await subscription.ping()
                    continue
                silence.reschedule(asyncio.get_running_loop().time() + 2 * _TIMEOUT)
                if event["type"] == "subscribe":
                    self._outage = None
                    self._note_health(None)
                    self._tried.set()
                    self._report_gap()
                    backoff.reset()
                elif event["type"] == "message" and not event["data"].startswith(self._sender):
                    self._deliver(event["data"][len(self._sender) :])


def _milliseconds(seconds: float) -> int:
    return max(1, math.ceil(seconds * 1000))
