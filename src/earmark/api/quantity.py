"""Kubernetes quantities such as `500m` and `80Gi`."""

import math
import re
from fractions import Fraction
from functools import lru_cache

PATTERN = r"^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$"

_SUFFIXES = {
    **{f"{letter}i": Fraction(1024) ** power for power, letter in enumerate("KMGTPE", 1)},
    # The space stands for no suffix.
    **{letter: Fraction(1000) ** power for power, letter in enumerate("num kMGTPE", -3)},
}


@lru_cache(maxsize=4096)
def parse(value: int | str) -> Fraction:
    """Return the exact value of a quantity. Raise ValueError if it is not one."""
    text = str(value)
    match = re.fullmatch(PATTERN, text) if len(text) <= 32 else None
    if not match:
        raise ValueError(f"{text[:40]!r} is not a quantity such as 4, 500m or 80Gi")
    number, suffix = Fraction(match[1]), match[3] or " "
    if suffix in _SUFFIXES:
        return number * _SUFFIXES[suffix]
    return number * Fraction(10) ** int(suffix[1:])  # An exponent, such as e3.


def millis(value: int | str) -> int:
    """Return a quantity in thousandths, rounded up."""
    return math.ceil(parse(value) * 1000)


def text(thousandths: int) -> str:
    """Return an amount in thousandths as a quantity, rounded for people to read."""
    for suffix in ("Ti", "Gi", "Mi"):
        if thousandths >= _SUFFIXES[suffix] * 1000:
            return f"{float(thousandths / _SUFFIXES[suffix] / 1000):.4g}{suffix}"
    return f"{thousandths}m" if thousandths % 1000 else str(thousandths // 1000)
