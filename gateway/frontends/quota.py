"""Counts what the gateway holds for its clients, against the limit on each kind."""

import asyncio
import time
from types import TracebackType
from typing import Protocol, Self

from gateway.config import Limits
from gateway.config.settings import caller_share
from gateway.exchange import Identity
from gateway.protocol.errors import Denied, LimitReached, RpcError


class Holder(Protocol):
    def abort(self, error: RpcError) -> None:
        """Gives up what it holds. Whoever waits on it gets the error."""


class Quota:
    def __init__(self, kind: str, limits: Limits) -> None:
        self.kind = kind
        self._limits = limits
        self._setting, self._caller_setting = f"max_{kind}", f"max_{kind}_per_caller"
        self._holders: dict[Holder, str] = {}
        self._by_caller: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._holders)

    def take(self, holder: Holder, caller: str) -> None:
        total = getattr(self._limits, self._setting)
        if len(self._holders) >= total:
            raise LimitReached(f"The gateway is at its limit of {total} (limits.{self._setting})")
        share = caller_share(total, getattr(self._limits, self._caller_setting), caller)
        held = self._by_caller.get(caller, 0)
        if held >= share:
            raise LimitReached(
                f"This caller is at its limit of {share} (limits.{self._caller_setting})", status=429
            )
        self._holders[holder] = caller
        self._by_caller[caller] = held + 1

    def release(self, holder: Holder) -> None:
        caller = self._holders.pop(holder, None)
        if caller is not None and (rest := self._by_caller.pop(caller) - 1):
            self._by_caller[caller] = rest

    def abort_all(self, error: RpcError, but: type | tuple[()] = ()) -> None:
        for holder in list(self._holders):
            if not isinstance(holder, but):
                holder.abort(error.copy())


class Running:
    """A share of a quota for the length of a `with` block, out of which `abort` raises its error."""

    __slots__ = ("_error", "_expiry", "_identity", "_quota", "_task")

    def __init__(self, quota: Quota, identity: Identity) -> None:
        self._quota = quota
        self._identity = identity
        self._error: RpcError | None = None
        self._expiry: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._quota.take(self, self._identity.key)
        return self

    def __exit__(self, kind: type[BaseException] | None, _: object, __: TracebackType | None) -> None:
        self._quota.release(self)
        if self._expiry:
            self._expiry.cancel()
        if self._error and self._task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise self._error from None

    def end_with_token(self, identity: Identity) -> None:
        """For a stream, which would otherwise outlast the right to read it."""
        if self._expiry:
            self._expiry.cancel()
        if identity.expires_at is not None:
            expired = Denied("The token that opened this stream has expired", status=401)
            self._expiry = self._task.get_loop().call_later(
                identity.expires_at - time.time(), self.abort, expired
            )

    def abort(self, error: RpcError) -> None:
        if self._error is None:
            self._error = error
            self._task.cancel()
