"""The labels of a node that has not been launched, of which some have a value that nobody can know yet."""

from collections.abc import Collection, Mapping
from typing import NamedTuple


class Unknown(NamedTuple):
    """What can be said of a label without knowing its value."""

    cure: str
    """Why it is unknown, or how it becomes known."""
    exists: bool = True
    """The node is sure to have the label."""
    prefix: str | None = ""
    """What the value begins with. None stands for a new name, which no selector can hold yet."""

    def meets(self, operator: str, values: Collection[str]) -> bool | None:
        """Return whether the label will pass a test, or None if that depends on its value."""
        if operator in ("Exists", "DoesNotExist"):
            return operator == "Exists" if self.exists else None
        if operator not in ("In", "NotIn"):
            return None
        could_be_listed = self.prefix is not None and any(value.startswith(self.prefix) for value in values)
        return None if could_be_listed else operator == "NotIn"


class ExpectedLabels(dict[str, str]):
    """The labels whose values are known. Those in `unknown` are not among them, and are not absent either."""

    __slots__ = ("unknown",)

    def __init__(self, known: Mapping[str, str], unknown: Mapping[str, Unknown]) -> None:
        super().__init__(known)
        if not self.keys().isdisjoint(unknown):
            unknown = {key: label for key, label in unknown.items() if key not in self}
        self.unknown = unknown


def unknown_in(labels: Mapping[str, str]) -> Mapping[str, Unknown]:
    """Return a node's unknown labels. One that has registered has none."""
    return labels.unknown if isinstance(labels, ExpectedLabels) else {}
