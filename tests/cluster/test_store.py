"""One contract for every kind of store."""

import asyncio
import itertools
import signal

import pytest

from gateway.cluster.embedded import EmbeddedStore
from gateway.cluster.valkey import ValkeyStore
from gateway.protocol.errors import Unavailable
from tests.support import eventually
from tests.support.services import Valkey

VALKEY = pytest.param("valkey", marks=pytest.mark.interop)


@pytest.fixture
async def valkey():
    async with Valkey() as server:
        yield server


async def connected(lab, url):
    store = ValkeyStore(url)
    lab.push_async_callback(store.close)
    await store.connect()
    return store


@pytest.fixture(params=["memory", "file", VALKEY])
async def open_store(request, lab, tmp_path):
    """Each call gives the view of another process."""
    server = await lab.enter_async_context(Valkey()) if request.param == "valkey" else None

    async def open_store():
        if server:
            return await connected(lab, server.url)
        store = EmbeddedStore(tmp_path, shared=True) if request.param == "file" else EmbeddedStore()
        lab.push_async_callback(store.close)
        return store

    return open_store


@pytest.fixture
async def store(open_store):
    return await open_store()


async def test_records(store):
    assert await store.get("a") is None
    await store.put("a", b"\x00\xff", 60)
    await store.put("empty", b"", 60)
    assert [await store.get("a"), await store.get("empty")] == [b"\x00\xff", b""]
    await store.delete("a")
    assert await store.get("a") is None


async def test_swap(store):
    for number, (held, expected, value) in enumerate(itertools.product([None, b"", b"x", b"y"], repeat=3)):
        key = str(number)
        if held is not None:
            await store.put(key, held, 60)
        assert await store.swap(key, expected, value, 60) is (held == expected)
        assert await store.get(key) == (value if held == expected else held)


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


@pytest.mark.parametrize("open_store", ["file", VALKEY], indirect=True)
async def test_processes_share_records_and_hear_only_each_other(open_store):
    stores, heard = [await open_store() for _ in range(2)], ([], [])
    totals = await asyncio.gather(*(store.add("n", 1, 60) for store in stores * 50))
    assert sorted(totals) == list(range(1, 101))
    assert sum(await asyncio.gather(*(store.swap("k", None, b"mine", 60) for store in stores * 5))) == 1
    for store, messages in zip(stores, heard, strict=True):
        store.subscribe(messages.append)
    await stores[0].publish(b"first")
    await stores[1].publish(b"second")
    await eventually(lambda: all(heard))
    assert heard == ([b"second"], [b"first"])


@pytest.mark.interop
@pytest.mark.parametrize("fault", ["killed", "frozen"])
async def test_an_outage_is_an_error_and_then_a_gap(valkey, lab, fault):
    store, gaps = await connected(lab, valkey.url), []
    store.subscribe(gaps.append, on_gap=lambda: gaps.append("gap"))
    await valkey.stop() if fault == "killed" else valkey.process.send_signal(signal.SIGSTOP)
    with pytest.raises(Unavailable, match="store is unavailable"):
        await store.put("k", b"v", 60)
    await eventually(lambda: store._outage)
    await valkey.start() if fault == "killed" else valkey.process.send_signal(signal.SIGCONT)
    await eventually(lambda: gaps)
    assert await store.add("n", 1, 60) == 1


@pytest.mark.interop
async def test_a_cancellation_is_never_lost_in_an_operation(lab, valkey):
    """A loop that outlived its cancellation would hang the shutdown."""
    store = await connected(lab, valkey.url)
    for turns in range(20):
        await store.get("warm")
        reading = asyncio.create_task(store.get("key"))
        for _ in range(turns):
            await asyncio.sleep(0)
        if reading.cancel():
            with pytest.raises(asyncio.CancelledError):
                await reading
