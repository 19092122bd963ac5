"""The figures of one run, as Markdown tables and a chart."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from bench.chart import dot_chart
from bench.measure import Contender, Figure

_TARGET_COLUMNS = ("Work", "Measured", "Spread", "Target", "Time")
_RIVAL_COLUMNS = (
    "Proxy",
    "CPU per call",
    "x relay",
    "Spread",
    "Calls/s",
    "Added p50",
    "Added p99",
    "At rate",
)
_GENERATED = re.compile(
    r"(?<=<!-- make bench-docs: begin -->\n).*(?=<!-- make bench-docs: end -->)", re.DOTALL
)


def _number(value: float) -> str:
    digits = 0 if isinstance(value, int) or value >= 100 else 1 if value >= 10 else 2
    return f"{value:.{digits}f}"


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} µs" if abs(seconds) < 0.001 else f"{_number(seconds * 1000)} ms"


def _spread(figure: Figure) -> str:
    return f"{_number(min(figure.rounds))} to {_number(max(figure.rounds))}" if figure.rounds else ""


def _table(columns: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    widths = [max(map(len, cells)) for cells in zip(columns, *rows, strict=True)]
    lines = [columns, tuple("-" * width for width in widths), *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines) if rows else ""


def _machine() -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"Measured on {os.cpu_count()} cores of {models[0] if models else platform.machine()}, Linux, "
        f"Python {platform.python_version()}, aiohttp {version('aiohttp')}, uvloop {version('uvloop')}."
    )


class Report:
    def __init__(self) -> None:
        self._targets: list[tuple[str, ...]] = []
        self._rivals: list[tuple[str, ...]] = []
        self._ratios: dict[str, float] = {}
        self.skipped: list[str] = []

    def add(self, work: str, figure: Figure, unit: str, target: float | None, seconds: float = 0) -> None:
        verdict = "" if target is None else f"{target:g}, {'met' if figure.value <= target else '**missed**'}"
        measured = f"{_number(figure.value)} {unit}".strip()
        self._targets.append(
            (work, measured, _spread(figure), verdict, _duration(seconds) if seconds else "")
        )

    def cpu(self, contender: Contender, yardstick: Contender, unit: str, target: float | None) -> None:
        self.add(contender.name, contender.relative_to(yardstick), unit, target, contender.cost)

    def compare(self, proxies: list[Contender], relay: Contender, direct: Contender) -> None:
        for proxy in sorted(proxies, key=lambda proxy: proxy.cost):
            ratio = proxy.relative_to(relay)
            cost = _duration(proxy.cost), _number(ratio.value), "" if proxy is relay else _spread(ratio)
            added = (_duration(proxy.percentile(rank) - direct.percentile(rank)) for rank in (50, 99))
            self._rivals.append((proxy.name, *cost, f"{proxy.throughput:,.0f}", *added, f"{proxy.rate}/s"))
            self._ratios[proxy.name] = ratio.value
        own = (f"({_duration(direct.percentile(rank))})" for rank in (50, 99))
        self._rivals.append((direct.name, "", "", "", f"{direct.throughput:,.0f}", *own, f"{direct.rate}/s"))

    def skip(self, what: str, reason: Exception) -> None:
        self.skipped.append(f"Skipped {what}: {reason}.")

    def markdown(self, chart: str = "") -> str:
        tables = _table(_TARGET_COLUMNS, self._targets), chart, _table(_RIVAL_COLUMNS, self._rivals)
        return "\n\n".join(filter(None, (*tables, *self.skipped, _machine()))) + "\n"

    def write_into(self, page: Path) -> None:
        """Replaces the page's generated part, and the chart beside it."""
        title, chart = "CPU time per small tool call, relative to a bare relay", page.with_suffix(".svg")
        rows = [
            (name, ratio, _number(ratio), name.startswith("eragate")) for name, ratio in self._ratios.items()
        ]
        chart.write_text(dot_chart(title, rows))
        page.write_text(
            _GENERATED.sub(lambda _: self.markdown(f"![{title}]({chart.name})"), page.read_text())
        )
