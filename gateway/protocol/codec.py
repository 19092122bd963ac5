"""JSON that stays bytes: only the levels that the gateway reads are ever decoded."""

import hashlib
import json
import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import Raw as Raw

Fields = dict[str, Raw]
"""One level of a JSON object, its values still encoded."""

NULL = Raw(b"null")

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode
_decode_fields = msgspec.json.Decoder(Fields).decode
_decode_items = msgspec.json.Decoder(list[Raw]).decode

# msgspec refuses half a surrogate pair, which real servers send when they cut a string short.
# Each function below therefore hands what msgspec refuses to the standard library.


def encode(value: Any) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return json.dumps(value, default=_plain, separators=(",", ":")).encode()


def _plain(value: Any) -> Any:
    """What msgspec encodes and the standard library does not."""
    if isinstance(value, Raw):
        return load(value)
    return msgspec.structs.asdict(value) if isinstance(value, msgspec.Struct) else msgspec.to_builtins(value)


def raw(value: Any) -> Raw:
    return Raw(encode(value))


def load(data: Raw | bytes) -> Any:
    try:
        return _decode(data)
    except msgspec.DecodeError:
        return load_unusual(bytes(data))


def load_unusual(source: str | bytes, constant: Callable[[str], None] = lambda _: None) -> Any:
    """A number that Python cannot hold becomes null, as in JavaScript's JSON. `constant` reads NaN."""
    return json.loads(source, parse_float=_float, parse_int=_int, parse_constant=constant)


def _float(digits: str) -> float | None:
    return number if math.isfinite(number := float(digits)) else None


def _int(digits: str) -> int | None:
    try:
        return int(digits)
    except ValueError:
        return None


def fields(data: Raw | bytes | None) -> Fields | None:
    """The members of a JSON object; None for anything else."""
    if not data:
        return None
    try:
        return _decode_fields(data)
    except msgspec.ValidationError:
        return None
    except msgspec.DecodeError:
        value = load(data)
        return to_fields(value) if isinstance(value, dict) else None


def items(data: Raw | bytes | None) -> list[Raw] | None:
    """The elements of a JSON array; None for anything else."""
    if not data:
        return None
    try:
        return _decode_items(data)
    except msgspec.ValidationError:
        return None
    except msgspec.DecodeError:
        value = load(data)
        return [raw(item) for item in value] if isinstance(value, list) else None


def text(data: Raw | None) -> str | None:
    """The value of a JSON string; None for anything else."""
    value = load(data) if data else None
    return value if isinstance(value, str) else None


def to_fields(value: dict[str, Any]) -> Fields:
    return {key: raw(member) for key, member in value.items()}


def from_fields(members: Fields) -> dict[str, Any]:
    return {key: load(member) for key, member in members.items()}


def without(members: Fields, *keys: str) -> Fields:
    return {key: member for key, member in members.items() if key not in keys}


def well_formed(data: bytes) -> bytes:
    """With "?" for each half of a surrogate pair, so that a typed decoder can read it."""
    if b"\\ud" not in data.lower():
        return data
    return json.dumps(load(data), ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def digest(value: Any) -> str:
    """Names a JSON value whatever the order of its keys."""
    canonical = json.dumps(value, sort_keys=True, default=load)
    return hashlib.blake2b(canonical.encode(), digest_size=16).hexdigest()


def one_line(data: bytes) -> bytes:
    """Drops the line breaks of pretty-printed JSON. Safe, since a string cannot hold one unescaped."""
    return data.translate(None, b"\r\n") if b"\n" in data or b"\r" in data else data


_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def nests_deeper_than(data: bytes, limit: int) -> bool:
    if data.count(b"{") + data.count(b"[") <= limit:
        return False
    structure = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_STEPS, _NOT_STRUCTURE)
    outside_strings = b"".join(structure.replace(b'""', b"").split(b'"')[::2])
    return max(accumulate(memoryview(outside_strings).cast("b")), default=0) > limit
