"""The command line of the benchmark."""

import gc
import os
import resource

import click
import uvloop

from bench.lab import OTHER_CORES, ROOT, Lab, Missing
from bench.measure import Effort
from bench.report import Report
from bench.scenarios import SCENARIOS

FULL = Effort(rounds=5, turns=5)
QUICK = Effort(rounds=2, turns=1, scale=0.02)


async def run(names: tuple[str, ...], effort: Effort) -> Report:
    report = Report()
    for name in names:
        click.echo(f"{name}: {SCENARIOS[name].__doc__}", err=True)
        try:
            async with Lab() as lab:
                await SCENARIOS[name](lab, effort, report)
        except Missing as reason:
            report.skip(name, reason)
    return report


@click.command(epilog="\b\n" + "\n".join(f"{name:9} {run.__doc__}" for name, run in SCENARIOS.items()))
@click.argument("scenarios", nargs=-1, type=click.Choice(list(SCENARIOS)), metavar="[SCENARIO]...")
@click.option("--quick", is_flag=True, help="Shows that it works; the figures are rough.")
@click.option("--docs", is_flag=True, help="Writes the figures into docs/performance.md.")
def main(scenarios: tuple[str, ...], quick: bool, docs: bool) -> None:
    """Measures the gateway beside other proxies. Runs every scenario unless some are named."""
    if docs and (scenarios or quick):
        raise click.UsageError("--docs takes its figures from one full run")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    os.sched_setaffinity(0, OTHER_CORES)
    gc.freeze()  # a long collection here would count as a proxy's latency
    report = uvloop.run(run(scenarios or tuple(SCENARIOS), QUICK if quick else FULL))
    click.echo(f"\n{report.markdown()}", nl=False)
    if docs:
        report.write_into(ROOT / "docs" / "performance.md")


main(prog_name="python -m bench")
