"""The objects in some files that a command made no use of."""

from collections.abc import Iterable
from typing import NamedTuple

from earmark.api.base import Json
from earmark.planner.refusals import first_few

_MAX_NAMES = 3


class Unread(NamedTuple):
    """One object that was skipped."""

    kind: str
    namespace: str
    name: str
    where: str
    """The file and the place in it."""
    reason: str

    @classmethod
    def of(cls, where: str, document: Json, reason: str) -> "Unread":
        metadata = found if isinstance(found := document.get("metadata"), dict) else {}
        namespace, name = (str(metadata.get(key) or "")[:253] for key in ("namespace", "name"))
        return cls(document["kind"][:100], namespace, name, where, reason)


def unread_warnings(unread: Iterable[Unread]) -> list[str]:
    """Return a line for each kind and reason, with the first few names."""
    names: dict[tuple[str, str], list[str]] = {}
    for entry in unread:
        name = "/".join(filter(None, (entry.namespace, entry.name))) or entry.where
        names.setdefault((entry.kind, entry.reason), []).append(name)
    return [
        f"{len(found)} {kind if len(found) == 1 else _plural(kind)} skipped: {reason} ({first_few(found, _MAX_NAMES)})"
        for (kind, reason), found in names.items()
    ]


def _plural(kind: str) -> str:
    if kind.endswith("y") and not kind.endswith(("ay", "ey")):
        return f"{kind[:-1]}ies"
    return f"{kind}es" if kind.endswith("ss") else f"{kind.removesuffix('s')}s"
