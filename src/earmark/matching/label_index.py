"""Many sets of labels at once. Each has a bit, and a requirement gives the mask of those that meet it."""

from collections.abc import Iterable, Mapping

from earmark.api.expected_labels import Unknown, unknown_in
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
        self._unknown_by_key: dict[str, dict[Unknown, int]] = {}
        self._masks_by_need: dict[Need, int] = {}

    def by_value(self, key: str) -> dict[str | None, int]:
        """Return the mask of the sets that have each value of the label, with None for those that have no known one.

        The result is shared, and must not be changed.
        """
        if (masks := self._masks_by_key.get(key)) is None:
            masks = {}
            for bit, labels in self._labels.items():
                value = labels.get(key)
                masks[value] = masks.get(value, 0) | bit
            self._masks_by_key[key] = masks
        return masks

    def unknown(self, key: str) -> dict[Unknown, int]:
        """Return the masks of the sets in which the label's value is not known yet. The result is shared too."""
        if (masks := self._unknown_by_key.get(key)) is None:
            masks = {}
            for bit, labels in self._labels.items() if None in self.by_value(key) else ():
                if label := unknown_in(labels).get(key):
                    masks[label] = masks.get(label, 0) | bit
            self._unknown_by_key[key] = masks
        return masks

    def undecided(self, need: Need) -> dict[Unknown, int]:
        """Return the masks of the sets that may or may not meet a requirement, because a label is unknown."""
        key, operator, values = need
        return {label: mask for label, mask in self.unknown(key).items() if label.meets(operator, values) is None}

    def meeting(self, needs: Iterable[Need], *, possibly: bool = False) -> int:
        """Return the mask of the sets that are sure to meet all the requirements, or that `possibly` do."""
        mask = self.everything
        for need in needs:
            if (sure := self._masks_by_need.get(need)) is None:
                sure = self._masks_by_need[need] = self._sure_to_meet(*need)
            mask &= sure | sum(self.undecided(need).values()) if possibly else sure
        return mask

    def _sure_to_meet(self, key: str, operator: str, values: tuple[str, ...]) -> int:
        mask = sum(bits for value, bits in self.by_value(key).items() if meets(value, operator, values))
        for label, bits in self.unknown(key).items():
            mask = mask | bits if label.meets(operator, values) else mask & ~bits
        return mask
