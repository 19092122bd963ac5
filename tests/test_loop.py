"""The collector's settings hold for a whole process, so they are tried in one of its own."""

import subprocess
import sys

LEAVES_CYCLES = """
import collections, sys
from gateway.app.loop import run

class Cycle:
    alive = 0

    def __init__(self):
        self.itself = self
        Cycle.alive += 1

    def __del__(self):
        Cycle.alive -= 1

async def main():
    in_use, most = collections.deque(maxlen=int(sys.argv[1])), 0
    for _ in range(int(sys.argv[2])):
        in_use.append(Cycle())
        most = max(most, Cycle.alive)
    print(most)

run(main())
"""


def test_cycles_that_outlive_a_young_collection_do_not_pile_up():
    in_use, made = 30_000, 1_000_000
    most_alive = subprocess.check_output([sys.executable, "-c", LEAVES_CYCLES, str(in_use), str(made)])
    assert in_use <= int(most_alive) < 5 * in_use
