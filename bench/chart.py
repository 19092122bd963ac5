"""A dot chart in SVG, on a logarithmic axis because the proxies differ by orders of magnitude."""

import math
from html import escape

_WIDTH, _LEFT, _RIGHT, _TOP, _ROW = 760, 230, 60, 48, 30
_INK, _FAINT, _OTHERS, _OURS = "#24292f", "#d8dee4", "#8c959f", "#0969da"


def dot_chart(title: str, rows: list[tuple[str, float, str, bool]]) -> str:
    """Each row is a name, a value, the value's label, and whether it stands out."""
    powers = [math.log10(value) for _, value, _, _ in rows]
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1
    bottom = _TOP + _ROW * len(rows)

    def x(power: float) -> int:
        return round(_LEFT + (power - low) / (high - low) * (_WIDTH - _LEFT - _RIGHT))

    def text(left: int, top: int, words: str, anchor: str = "start", bold: bool = False) -> str:
        weight = ' font-weight="600"' if bold else ""
        return f'<text x="{left}" y="{top}" text-anchor="{anchor}"{weight}>{escape(words)}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + 32}" width="{_WIDTH}" '
        f'role="img" font-family="sans-serif" font-size="13" fill="{_INK}">',
        f"<title>{escape(title)}</title>",
        '<rect width="100%" height="100%" fill="white"/>',
        text(16, 26, f"{title} (log scale; less is better)", bold=True),
    ]
    for tick in range(low, high + 1):
        parts.append(f'<path d="M{x(tick)} {_TOP}V{bottom}" stroke="{_FAINT if tick else _OTHERS}"/>')
        parts.append(text(x(tick), bottom + 18, f"{10**tick:g}", "middle"))
    for number, ((name, _, label, ours), power) in enumerate(zip(rows, powers, strict=True)):
        y = _TOP + _ROW * number + _ROW // 2
        parts.append(text(_LEFT - 14, y + 4, name, "end", ours))
        parts.append(f'<path d="M{_LEFT} {y}H{x(power)}" stroke="{_FAINT}" stroke-dasharray="2 3"/>')
        parts.append(f'<circle cx="{x(power)}" cy="{y}" r="6" fill="{_OURS if ours else _OTHERS}"/>')
        parts.append(text(x(power) + 12, y + 4, label, bold=ours))
    return "\n".join([*parts, "</svg>\n"])
