"""Why something may not, or cannot, run somewhere."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

_DETAILS_SHOWN = 2


class Refusal(NamedTuple):
    rule: str
    """The same words wherever the rule refuses, so that refusals can be counted."""
    detail: str = ""
    """Names and amounts. Never an object of another namespace."""

    def __str__(self) -> str:
        return f"{self.rule} ({self.detail})" if self.detail else self.rule


def counted(refusals: Iterable[tuple[Refusal, int]]) -> str:
    """Any number of refusals as one short list, the commonest rule first."""
    counts: Counter[str] = Counter()
    details: dict[str, set[str]] = {}
    for refusal, count in refusals:
        counts[refusal.rule] += count
        details.setdefault(refusal.rule, set()).update(filter(None, [refusal.detail]))
    parts = []
    for rule, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        shown = sorted(details[rule])
        if len(shown) > _DETAILS_SHOWN:
            shown[_DETAILS_SHOWN:] = [f"and {len(shown) - _DETAILS_SHOWN} more"]
        parts.append(f"{count} {Refusal(rule, '; '.join(shown))}")
    return ", ".join(parts)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
