"""Load, and the arithmetic on it. Contenders take short turns, so that a machine's moods hit all alike."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from bench.lab import Program

T = TypeVar("T")
Work = Callable[[], Awaitable[object]]

LANES = 16
"""Requests under way at once."""
_TURN = 0.25
_RATE = 200
_WARM_UP = 3000
"""Calls that are not counted, as Node's compiler needs them. A slow contender stops short of it."""


@dataclass(frozen=True)
class Effort:
    rounds: int
    turns: int
    """Of each contender in each round."""
    scale: float = 1.0
    """The share of the streams and parked calls to open."""


@dataclass(frozen=True)
class Figure:
    value: float
    rounds: Sequence[float] = ()
    """The same figure from each round alone."""


@dataclass(eq=False)
class Contender:
    name: str
    programs: Sequence[Program]
    """Whose CPU time counts."""
    work: Work
    lanes: int = LANES
    cpu: list[float] = field(default_factory=list)
    """Seconds in each round."""
    done: list[int] = field(default_factory=list)
    elapsed: float = 0
    latencies: list[float] = field(default_factory=list)

    @property
    def cost(self) -> float:
        return sum(self.cpu) / sum(self.done)

    @property
    def throughput(self) -> float:
        return sum(self.done) / self.elapsed

    @property
    def rate(self) -> int:
        """For latency: the same for all, but never so near a slow proxy's limit that a queue forms."""
        return max(1, min(_RATE, int(self.throughput / 3)))

    def relative_to(self, other: "Contender") -> Figure:
        rounds = zip(self.cpu, self.done, other.cpu, other.done, strict=True)
        return Figure(self.cost / other.cost, [(a / m) / (b / n) for a, m, b, n in rounds])

    def percentile(self, rank: int) -> float:
        return statistics.quantiles(self.latencies, n=100, method="inclusive")[rank - 1]

    def cpu_so_far(self) -> float:
        return sum(program.cpu_seconds() for program in self.programs)


async def repeat(work: Callable[[], Awaitable[T]], times: int, lanes: int = LANES) -> list[T]:
    remaining = iter(range(times))

    async def lane() -> list[T]:
        return [await work() for _ in remaining]

    return [result for results in await asyncio.gather(*(lane() for _ in range(lanes))) for result in results]


async def saturate(contender: Contender, seconds: float) -> int:
    """Keeps every lane busy. Returns how much work was done."""
    end, done = time.perf_counter() + seconds, 0

    async def lane() -> None:
        nonlocal done
        while time.perf_counter() < end:
            await contender.work()
            done += 1

    await asyncio.gather(*(lane() for _ in range(contender.lanes)))
    return done


async def race(contenders: Sequence[Contender], effort: Effort) -> None:
    """Measures CPU time and throughput."""
    for contender in contenders:
        warmed = 0
        for _ in range(effort.rounds * effort.turns):
            if warmed < _WARM_UP:
                warmed += await saturate(contender, _TURN)
    for number in range(effort.rounds):
        for contender in contenders:
            contender.cpu.append(0)
            contender.done.append(0)
        for _ in range(effort.turns):
            for contender in reversed(contenders) if number % 2 else contenders:
                await repeat(contender.work, contender.lanes, contender.lanes)  # reopens idle connections
                began, before = time.perf_counter(), contender.cpu_so_far()
                contender.done[-1] += await saturate(contender, _TURN)
                contender.cpu[-1] += contender.cpu_so_far() - before
                contender.elapsed += time.perf_counter() - began


async def pace(contenders: Sequence[Contender], effort: Effort) -> None:
    """Measures latency at a fixed rate, after `race`. A slow reply does not delay the next request."""

    async def timed(contender: Contender, delay: float) -> None:
        await asyncio.sleep(delay)
        began = time.perf_counter()
        await contender.work()
        contender.latencies.append(time.perf_counter() - began)

    for _ in range(effort.rounds):
        for contender in contenders:
            await contender.work()
            count = max(2, int(contender.rate * _TURN * effort.turns))
            await asyncio.gather(*(timed(contender, (n + 2) / contender.rate) for n in range(count)))
