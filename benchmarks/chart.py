"""Line charts as SVG."""

import math

_COLOURS = ["#6b7280", "#b91c1c", "#b45309", "#1d4ed8", "#047857"]
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 560, 40, 320


def line_chart(title, unit, series):
    """The first line is dashed."""
    most, steps = max(map(max, series.values())), max(map(len, series.values())) - 1

    def x(step):
        return round(_LEFT + (_RIGHT - _LEFT) * step / steps, 1)

    parts = _frame(title, most, {x(step): f"{unit} {step}" for step in range(0, steps + 1, 5)})
    above = 0
    for index, (name, values) in sorted(enumerate(series.items()), key=lambda each: -each[1][1][-1]):
        above = max(_y(values[-1], most) + 4, above + 15)
        parts += _line(index, name, [(x(step), _y(value, most)) for step, value in enumerate(values)], above)
    return _svg(parts)


def trade_off_chart(title, axis, series, percents=(0.05, 0.1, 0.25, 0.5, 1, 2, 4)):
    """Each line's points are a percentage, on a logarithmic axis, and a value. The first line is dashed."""
    least, greatest = percents[0], percents[-1]
    most = max(value for points in series.values() for percent, value in points if percent >= least)

    def x(percent):
        return round(_LEFT + (_RIGHT - _LEFT) * math.log(percent / least) / math.log(greatest / least), 1)

    parts = _frame(title, most, {x(percent): f"{percent}%" for percent in percents})
    parts.append(f'<text x="{_RIGHT + 24}" y="342">{axis}</text>')
    box = f'x="{_LEFT}" y="{_TOP - 8}" width="{_RIGHT - _LEFT}" height="{_BOTTOM - _TOP + 16}"'
    parts.append(f'<clipPath id="plot"><rect {box}/></clipPath>')
    for index, (name, points) in enumerate(series.items()):
        places = [(x(percent), _y(value, most)) for percent, value in points if percent]
        line, label = _line(index, name, places, _TOP + 20 * (index + 1))
        dots = "".join(f'<circle cx="{left}" cy="{top}" r="2.5"/>' for left, top in places)
        parts += [f'<g clip-path="url(#plot)" fill="{_COLOURS[index]}">{line}{dots}</g>', label]
    return _svg(parts)


def _y(value, most):
    return round(_BOTTOM - (_BOTTOM - _TOP) * value / most, 1)


def _frame(title, most, ticks):
    grid = 10 ** math.floor(math.log10(most))
    grid = grid / 2 if most / grid < 3 else grid
    parts = [f'<rect width="760" height="360" fill="white"/><text x="{_LEFT}" y="22" font-weight="bold">{title}</text>']
    for value in (line * grid for line in range(int(most / grid) + 1)):
        parts.append(f'<path d="M{_LEFT} {_y(value, most)}H{_RIGHT}" stroke="#e5e7eb"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{_y(value, most) + 4}" text-anchor="end">{value:,.0f}</text>')
    return parts + [f'<text x="{x}" y="342" text-anchor="middle">{text}</text>' for x, text in ticks.items()]


def _line(index, name, places, label_y):
    points = " ".join(f"{x},{y}" for x, y in places)
    style = f'stroke="{_COLOURS[index]}" stroke-width="2"' + ("" if index else ' stroke-dasharray="5 4"')
    label = f'<text x="{_RIGHT + 8}" y="{label_y}" fill="{_COLOURS[index]}">{name}</text>'
    return [f'<polyline points="{points}" fill="none" {style}/>', label]


def _svg(parts):
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 360" font-family="sans-serif" font-size="13">'
    return "\n".join([head, *parts, "</svg>\n"])
