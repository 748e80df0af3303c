"""A line chart as SVG."""

import math

_COLOURS = ["#6b7280", "#b91c1c", "#b45309", "#1d4ed8"]
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 560, 40, 320


def line_chart(title, unit, series):
    """The first line is dashed."""
    most, steps = max(map(max, series.values())), max(map(len, series.values())) - 1
    grid = 10 ** math.floor(math.log10(most))
    grid = grid / 2 if most / grid < 3 else grid

    def x(step):
        return round(_LEFT + (_RIGHT - _LEFT) * step / steps, 1)

    def y(value):
        return round(_BOTTOM - (_BOTTOM - _TOP) * value / most, 1)

    parts = [f'<rect width="760" height="360" fill="white"/><text x="{_LEFT}" y="22" font-weight="bold">{title}</text>']
    for value in (each * grid for each in range(int(most / grid) + 1)):
        parts.append(f'<path d="M{_LEFT} {y(value)}H{_RIGHT}" stroke="#e5e7eb"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y(value) + 4}" text-anchor="end">{value:,.0f}</text>')
    parts += [
        f'<text x="{x(each)}" y="342" text-anchor="middle">{unit} {each}</text>' for each in range(0, steps + 1, 5)
    ]
    above = 0
    for index, (name, values) in sorted(enumerate(series.items()), key=lambda each: -each[1][1][-1]):
        points = " ".join(f"{x(step)},{y(value)}" for step, value in enumerate(values))
        style = f'stroke="{_COLOURS[index]}" stroke-width="2"' + ("" if index else ' stroke-dasharray="5 4"')
        above = max(y(values[-1]) + 4, above + 15)
        parts.append(f'<polyline points="{points}" fill="none" {style}/>')
        parts.append(f'<text x="{_RIGHT + 8}" y="{above}" fill="{_COLOURS[index]}">{name}</text>')
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 360" font-family="sans-serif" font-size="13">'
    return "\n".join([head, *parts, "</svg>\n"])
