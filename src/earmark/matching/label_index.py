"""Many sets of labels at once. Each has a bit, and a requirement gives the mask of those that meet it."""

from collections.abc import Iterable, Mapping

from earmark.matching.requirements import Need, meets


class LabelIndex:
    def __init__(self, labels: Mapping[int, Mapping[str, str]]) -> None:
        self._labels, self.everything = labels, sum(labels)
        self._by_value: dict[str, dict[str | None, int]] = {}
        self._known: dict[Need, int] = {}

    def by_value(self, key: str) -> dict[str | None, int]:
        if (masks := self._by_value.get(key)) is None:
            masks = self._by_value[key] = {}
            for bit, each in self._labels.items():
                masks[each.get(key)] = masks.get(each.get(key), 0) | bit
        return masks

    def meeting(self, needs: Iterable[Need]) -> int:
        mask = self.everything
        for need in needs:
            if need not in self._known:
                options = self.by_value(need[0]).items()
                self._known[need] = sum(bits for value, bits in options if meets(value, *need[1:]))
            mask &= self._known[need]
        return mask
