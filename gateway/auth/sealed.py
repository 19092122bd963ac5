"""Typed records that are safe in a browser, a client or the store."""

from typing import Generic, TypeVar

import msgspec

from gateway.cluster import Sealer

T = TypeVar("T")

_FORMAT = 1


class Sealed(Generic[T]):
    """A record opens only as the same shape, for the same purpose."""

    def __init__(self, sealer: Sealer, shape: type[T], purpose: str) -> None:
        self._sealer = sealer
        self._shape = shape
        self._purpose = f"auth/{_FORMAT}/{purpose}"

    def seal(self, record: T) -> str:
        return self._sealer.seal(self._purpose, msgspec.json.encode(record))

    def open(self, sealed: str | bytes | None) -> T | None:
        text = sealed.decode() if isinstance(sealed, bytes) else sealed
        data = self._sealer.open(self._purpose, text or "")
        return None if data is None else msgspec.json.decode(data, type=self._shape)
