"""One contract for every kind of store."""

import asyncio

import pytest

from gateway.cluster.embedded import EmbeddedStore


@pytest.fixture(params=["memory", "file"])
async def store(request, tmp_path):
    store = EmbeddedStore(tmp_path if request.param == "file" else None)
    yield store
    await store.close()


async def test_records(store):
    assert await store.get("a") is None
    await store.put("a", b"\x00\xff", 60)
    await store.put("empty", b"", 60)
    assert [await store.get("a"), await store.get("empty")] == [b"\x00\xff", b""]
    await store.delete("a")
    assert await store.get("a") is None


@pytest.mark.parametrize("held", [None, b"", b"x"])
@pytest.mark.parametrize("expected", [None, b"", b"x"])
@pytest.mark.parametrize("value", [None, b"y"])
async def test_swap(store, held, expected, value):
    if held is not None:
        await store.put("k", held, 60)
    assert await store.swap("k", expected, value, 60) is (held == expected)
    assert await store.get("k") == (value if held == expected else held)


async def test_counters(store):
    assert [await store.add("n", amount, 60) for amount in (2, 2**40, -(2**40), -3)] == [2, 2**40 + 2, 2, -1]
    assert await store.get("n") == b"-1"


async def test_scan_takes_its_prefix_literally(store):
    for key in ("u*[%_:1", "u*[%_:é", "u*[%_", "ux[xx:1"):
        await store.put(key, b"v", 60)
    assert await store.scan("u*[%_:") == {"u*[%_:1": b"v", "u*[%_:é": b"v"}


async def test_everything_expires(store):
    await store.put("put", b"v", 0.01)
    await store.swap("swapped", None, b"v", 0.01)
    await store.add("added", 5, 0.01)
    await asyncio.sleep(0.03)
    assert await store.scan("") == {}
    assert not await store.swap("put", b"v", b"w", 60)
    assert await store.swap("swapped", None, b"w", 60)
    assert await store.add("added", 1, 60) == 1
