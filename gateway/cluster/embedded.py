"""The store of one gateway: SQLite, in memory or in a file that its workers share."""

import asyncio
import contextlib
import sqlite3
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from gateway.cluster.store import FORMAT, Store
from gateway.concurrency import Tasks

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS records (key TEXT PRIMARY KEY, value BLOB, expires REAL) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_expiry ON records (expires);
CREATE TABLE IF NOT EXISTS messages (id INTEGER PRIMARY KEY AUTOINCREMENT, sender, body, expires);
"""
_LIVE = "key = :key AND expires > :now"
_UPSERT = "INSERT INTO records VALUES (:key, :value, :now + :ttl) ON CONFLICT DO UPDATE SET"
_PUT = f"{_UPSERT} value = :value, expires = :now + :ttl"
_ADD = f"""{_UPSERT}
    value = CAST(iif(expires > :now, value + :value, :value) AS BLOB),
    expires = iif(expires > :now, expires, :now + :ttl)
    RETURNING value"""
_POLL_INTERVAL = 0.05
_SWEEP_INTERVAL = 30


class EmbeddedStore(Store):
    """Each operation is one statement, and so atomic among processes."""

    def __init__(self, folder: Path | None = None, *, shared: bool = False) -> None:
        super().__init__()
        path = folder / f"store-{FORMAT}.sqlite" if folder else ":memory:"
        self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        self._db.executescript(_SCHEMA)
        # A file may wait for the disk or for another worker's lock, which the event loop must not.
        self._thread = ThreadPoolExecutor(1, "store") if folder else None
        self._sender = uuid.uuid4().bytes if shared else None
        self._tasks = Tasks()
        self._tasks.spawn(self._sweep())
        if shared:
            [(last,)] = self._db.execute("SELECT total(seq) FROM sqlite_sequence")
            self._tasks.spawn(self._listen(last))

    async def get(self, key: str) -> bytes | None:
        rows = await self._run(f"SELECT CAST(value AS BLOB) FROM records WHERE {_LIVE}", key=key)
        return rows[0][0] if rows else None

    async def put(self, key: str, value: bytes, ttl: float) -> None:
        await self._run(_PUT, key=key, value=value, ttl=ttl)

    async def delete(self, key: str) -> None:
        await self._run("DELETE FROM records WHERE key = :key", key=key)

    async def swap(self, key: str, expected: bytes | None, value: bytes | None, ttl: float) -> bool:
        if expected is None and value is None:
            return await self.get(key) is None
        if expected is None:
            change = f"{_PUT} WHERE expires <= :now"
        else:
            action = "UPDATE records SET value = :value, expires = :now + :ttl"
            change = "DELETE FROM records" if value is None else action
            change += f" WHERE {_LIVE} AND CAST(value AS BLOB) = :expected"
        return bool(
            await self._run(f"{change} RETURNING 1", key=key, expected=expected, value=value, ttl=ttl)
        )

    async def add(self, key: str, amount: int, ttl: float) -> int:
        [(total,)] = await self._run(_ADD, key=key, value=amount, ttl=ttl)
        return int(total)

    async def scan(self, prefix: str) -> dict[str, bytes]:
        query = "SELECT key, CAST(value AS BLOB) FROM records WHERE key BETWEEN :a AND :z AND expires > :now"
        return dict(await self._run(query, a=prefix, z=prefix + "\U0010ffff"))

    async def publish(self, message: bytes) -> None:
        if self._sender:
            insert = "INSERT INTO messages VALUES (NULL, :sender, :body, :now + :ttl)"
            await self._run(insert, sender=self._sender, body=message, ttl=_SWEEP_INTERVAL)

    async def close(self) -> None:
        await self._tasks.close()
        if self._thread:
            self._thread.shutdown()
        self._db.close()

    async def _run(self, statement: str, **values: Any) -> list[Any]:
        with self._operation(sqlite3.Error):
            return await self._execute(statement, **values)

    async def _execute(self, statement: str, **values: Any) -> list[Any]:
        def rows() -> list[Any]:
            return self._db.execute(statement, {**values, "now": time.time()}).fetchall()

        return await asyncio.wrap_future(self._thread.submit(rows)) if self._thread else rows()

    async def _listen(self, last: int) -> None:
        while True:
            await asyncio.sleep(_POLL_INTERVAL)
            with contextlib.suppress(sqlite3.Error):  # the next poll catches up
                query = "SELECT id, sender, body FROM messages WHERE id > :last ORDER BY id"
                for number, sender, body in await self._execute(query, last=last):
                    if number != last + 1:
                        self._report_gap()
                    last = number
                    if sender != self._sender:
                        self._deliver(body)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_INTERVAL)
            for table in ("records", "messages"):
                with contextlib.suppress(sqlite3.Error):  # reads skip what has expired anyway
                    await self._execute(f"DELETE FROM {table} WHERE expires <= :now")
