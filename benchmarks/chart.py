"""A bar for each workload's speed-up, to the right for a win and to the left for a loss."""

import math
from html import escape

_WIDTH, _LABELS, _ROW, _MARGIN = 720, 190, 26, 50
_WIN, _LOSS, _INK = "#2a7f62", "#c0492f", "#222"


def draw_chart(gains: dict[str, float]) -> str:
    """On a scale of doublings, so that half as fast is as long a bar as twice as fast."""
    powers = [0, *map(math.log2, gains.values())]
    low, high = math.floor(min(powers)), math.ceil(max(powers))
    bottom = _MARGIN + _ROW * len(gains)

    def place(power: float) -> float:
        return _LABELS + (power - low) / max(1, high - low) * (_WIDTH - _LABELS - _MARGIN)

    parts = [_text(10, 24, "Times the speed of the peer at its better setting", "start")]
    for power in range(low, high + 1):
        x, colour = place(power), "#ddd" if power else _INK
        parts.append(f'<path d="M{x:.0f} {_MARGIN - 6}V{bottom}" stroke="{colour}"/>')
        parts.append(_text(x, bottom + 16, f"{2.0**power:g}", "middle"))
    for at, (name, gain) in enumerate(gains.items()):
        y, (left, right) = _MARGIN + at * _ROW, sorted([place(0), place(math.log2(gain))])
        bar = f'x="{left:.0f}" y="{y}" width="{right - left:.0f}" height="18"'
        parts.append(f'<rect {bar} fill="{_WIN if gain >= 1 else _LOSS}"/>')
        parts.append(_text(_LABELS - 10, y + 14, name, "end"))
        parts.append(_text(right + 6, y + 14, f"{gain:.2f}", "start"))
    size = f'width="{_WIDTH}" height="{bottom + 28}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}" fill="{_INK}">{escape(text)}</text>'
