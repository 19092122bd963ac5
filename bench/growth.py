"""`make growth`: ten times the tools, or ten times the result, must cost about ten times as much."""

import asyncio
import sys
from collections.abc import Awaitable, Callable

import uvloop

from bench.clients import Client, LegacyClient, ModernClient
from bench.lab import Lab

TIMES = 10
MOST = 15
"""The growth that still counts as linear. Quadratic would be 100."""
_ROUNDS = 5

Work = Callable[[Client, int], Awaitable[None]]
JOBS: list[tuple[str, str, int, Work]] = [
    ("10,000 tools", "tools", 10_000, Client.list_tools),
    ("64 MiB result", "large", 64 * 2**20, Client.large),
]


async def cost(path: str, client_era: str, query: str, work: Work, size: int) -> tuple[float, int]:
    """The least CPU time and rise in memory. Each gateway is new, so that no size finds pages to reuse."""
    async with Lab() as lab:
        backend = await lab.backend()
        seconds, peaks = [], []
        for _ in range(_ROUNDS):
            gateway = await lab.gateway({"url": f"{backend.origin}/{path}?{query}={size}"})
            client: Client = ModernClient(lab.http, gateway.url)
            if client_era == "legacy":
                client = await LegacyClient(lab.http, gateway.url).connect()
            await ModernClient(lab.http, gateway.url, token="warm-up").discover()
            gateway.reset_peak_memory()
            cpu, memory = gateway.cpu_seconds(), gateway.memory()
            await work(client, size)
            await asyncio.sleep(0.05)  # freeing it all counts too
            seconds.append(gateway.cpu_seconds() - cpu)
            peaks.append(gateway.memory("VmHWM") - memory)
            gateway.kill()
        return min(seconds), min(peaks)


async def main() -> bool:
    print("| Work | Client | Server | CPU time | Growth | Peak memory | Growth |\n" + "|---" * 7 + "|")
    growths = []
    for name, query, size, work in JOBS:
        for client, server in (("modern", "legacy"), ("legacy", "modern")):
            small_cpu, small_peak = await cost(server, client, query, work, size // TIMES)
            cpu, peak = await cost(server, client, query, work, size)
            growths += [cpu / small_cpu, peak / small_peak]
            figures = (
                f"{cpu * 1000:.0f} ms | {growths[-2]:.1f}x | {peak / 2**20:.0f} MiB | {growths[-1]:.1f}x"
            )
            print(f"| {name} | {client} | {server} | {figures} |", flush=True)
    return max(growths) <= MOST


if __name__ == "__main__" and not uvloop.run(main()):
    sys.exit(f"A cost grew more than {MOST} times for {TIMES} times the size.")
