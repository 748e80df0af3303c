"""Many sets of labels at once. Each has a bit, and a requirement gives the mask of those that meet it."""

from collections.abc import Iterable, Mapping

from earmark.matching.requirements import Need, meets


class LabelIndex:
    """An index over sets of labels, each of which is given under its own bit.

    The planner's threads share an index without a lock. A cache entry is therefore stored only once it is complete,
    and never changed afterwards. At worst, two threads work out the same entry.
    """

    def __init__(self, labels: Mapping[int, Mapping[str, str]]) -> None:
        self._labels = labels
        self.everything = sum(labels)
        """The mask of all the sets."""
        self._masks_by_key: dict[str, dict[str | None, int]] = {}
        self._masks_by_need: dict[Need, int] = {}

    def by_value(self, key: str) -> dict[str | None, int]:
        """Return the mask of the sets that have each value of the label, with None for the sets that lack it.

        The result is shared, and must not be changed.
        """
        if (masks := self._masks_by_key.get(key)) is None:
            masks = {}
            for bit, labels in self._labels.items():
                value = labels.get(key)
                masks[value] = masks.get(value, 0) | bit
            self._masks_by_key[key] = masks
        return masks

    def meeting(self, needs: Iterable[Need]) -> int:
        """Return the mask of the sets that meet all the requirements."""
        mask = self.everything
        for need in needs:
            if need not in self._masks_by_need:
                key, operator, values = need
                masks = self.by_value(key)
                self._masks_by_need[need] = sum(bits for value, bits in masks.items() if meets(value, operator, values))
            mask &= self._masks_by_need[need]
        return mask
