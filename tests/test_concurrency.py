"""Alarms ring as the loop's own timers would."""

import asyncio
import time

from gateway.concurrency import Alarm
from tests.support import eventually


async def test_alarms_ring_in_order_never_early_and_not_once_cancelled():
    loop, rung = asyncio.get_running_loop(), []

    def alarm(name, seconds=0.02):
        due = time.monotonic() + seconds
        return Alarm(loop, seconds, lambda: rung.append((name, time.monotonic() >= due)))

    for _ in range(2):  # the second time, their clock has run down
        rung.clear()
        first, late = alarm("cancelled"), alarm("late", 60)
        first.cancel()
        await asyncio.sleep(0.005)
        alarm("one"), alarm("two")
        await eventually(lambda: len(rung) >= 2)
        late.cancel()
        assert rung == [("one", True), ("two", True)]


async def test_an_alarm_that_raises_stops_no_other():
    loop, rung = asyncio.get_running_loop(), asyncio.Event()
    Alarm(loop, 0.001, lambda: 1 / 0)
    Alarm(loop, 0.001, rung.set)
    assert await eventually(rung.is_set)
