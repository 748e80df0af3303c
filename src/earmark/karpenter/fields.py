"""The fields of one of Karpenter's objects. Reading one is recorded, so that those never read can be named."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel

from earmark.api import quantity
from earmark.api.base import Json
from earmark.api.kinds import InvalidError, parse
from earmark.api.node_pool import NodePool

_T = TypeVar("_T")
_TYPE_NAMES = {str: "a string", int: "a whole number", bool: "true or false", dict: "a mapping", list: "a list"}
_MAX_KEY = 317
_MAX_ITEMS = 1000
_BOOKKEEPING = (
    "name",
    "namespace",
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "finalizers",
    "managedFields",
    "selfLink",
)
_OWN_ANNOTATIONS = (
    "kubectl.kubernetes.io/last-applied-configuration",
    "karpenter.sh/nodepool-hash",
    "karpenter.sh/nodepool-hash-version",
    "karpenter.sh/stored-version-migrated",
    "karpenter.k8s.aws/ec2nodeclass-hash",
    "karpenter.k8s.aws/ec2nodeclass-hash-version",
)
_V1BETA1_KUBELET = "compatibility.karpenter.sh/v1beta1-kubelet-conversion"


class Outcome(StrEnum):
    """What became of a field."""

    INVALID = "Invalid"
    """It is malformed, so its object is left out."""
    NOT_CARRIED = "NotCarried"
    APPROXIMATE = "Approximate"
    GUESSED = "Guessed"
    """The output needs a value that the input does not state."""
    CAUTION = "Caution"
    """It is carried, and has an effect beside Karpenter that is easy to miss."""


class Note(NamedTuple):
    """Something to know about one field. It never quotes user data, which can hold secrets."""

    object: str
    """As KIND/NAME."""
    path: str
    outcome: Outcome
    why: str
    cure: str

    def __str__(self) -> str:
        return f"{self.object}: {self.path}: {self.why}. {self.cure}."


class MalformedError(Exception):
    """A field cannot be read, so nothing that depends on its object is imported."""

    def __init__(self, note: Note) -> None:
        super().__init__(str(note))
        self.note = note


@dataclass
class _Record:
    """What has been made of one object so far."""

    title: str
    notes: list[Note]
    settled: set[tuple[str | int, ...]] = field(default_factory=set)
    """The fields that are carried or named, with all that is in them."""
    entered: set[tuple[str | int, ...]] = field(default_factory=set)
    """The mappings and lists that have been looked into."""


class Field:
    """A place in an object, which may be absent. It is true if it is present."""

    def __init__(self, value: Any, steps: tuple[str | int, ...], record: _Record) -> None:
        self.value, self._steps, self._record = value, steps, record

    @classmethod
    def of_object(cls, document: Json, notes: list[Note]) -> "Field":
        """Return a whole object. What is noted of its fields is added to `notes`."""
        return cls(document, (), _Record(title_of(document), notes))

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, key: str) -> "Field":
        self._record.entered.add(self._steps)
        return Field((self._checked(dict) or {}).get(key), (*self._steps, key), self._record)

    @property
    def path(self) -> str:
        parts = (
            f".{step}" if isinstance(step, str) and step.isidentifier() else f"[{step}]"
            for step in (step[:_MAX_KEY] if isinstance(step, str) else step for step in self._steps)
        )
        return "".join(parts).removeprefix(".")

    def items(self) -> list["Field"]:
        """Return the items of a list, or none if it is absent."""
        self._record.entered.add(self._steps)
        values = self._checked(list) or []
        return [Field(value, (*self._steps, index), self._record) for index, value in enumerate(values)]

    def entries(self) -> dict[str, "Field"]:
        """Return the fields of a mapping by key, or none if it is absent."""
        self._record.entered.add(self._steps)
        return {str(key): self[key] for key, value in (self._checked(dict) or {}).items() if value is not None}

    def take(self, of_type: type[_T]) -> _T | None:
        """Return the value, and count the field as carried."""
        self.settle()
        return self._checked(of_type)

    def text(self) -> str:
        """Take a string, which is empty if it is absent. A whole number counts as its digits."""
        if type(self.value) is int:
            return str(self.take(int))
        return self.take(str) or ""

    def required_text(self) -> str:
        if not (text := self.text()):
            raise self.malformed("required")
        return text

    def amount(self) -> int:
        """Take a quantity, in thousandths."""
        self.settle()
        try:
            return quantity.millis(str(self.value))
        except ValueError:
            raise self.malformed("must be a quantity such as 4, 500m or 80Gi") from None

    def settle(self) -> None:
        """Count the field as carried, or as one that means nothing outside its cluster."""
        self._record.settled.add(self._steps)

    def settle_items(self, *keys: str) -> None:
        """Settle these fields of each item of a list, and leave any others to be named."""
        for item in self.items():
            for key in keys:
                item[key].settle()

    def note(self, outcome: Outcome, why: str, cure: str) -> None:
        self._record.notes.append(Note(self._record.title, self.path or "spec", outcome, why, cure))

    def drop(self, why: str, cure: str) -> None:
        """Name the field as not carried, if it is present."""
        if self:
            self.settle()
            self.note(Outcome.NOT_CARRIED, why, cure)

    def drop_unless(self, same: object, why: str, cure: str) -> None:
        """Name the field as not carried, unless its value is what Earmark does anyway."""
        if self.value == same:
            self.settle()
        else:
            self.drop(why, cure)

    def malformed(self, why: str) -> MalformedError:
        cure = "Correct it and import again"
        return MalformedError(Note(self._record.title, self.path, Outcome.INVALID, why, cure))

    def drop_the_rest(self) -> None:
        """Name each field of a whole object that is neither carried nor named yet."""
        for key in ("apiVersion", "kind", "status"):
            self[key].settle()
        metadata = self["metadata"]
        for key in _BOOKKEEPING:
            metadata[key].settle()
        annotations = metadata["annotations"]
        annotations[_V1BETA1_KUBELET].drop(
            "these kubelet settings, left from v1beta1, override the EC2NodeClass's in Karpenter and are not read",
            "Write them in the pool's kubelet",
        )
        for marks, own in ((metadata["labels"], ()), (annotations, (*_OWN_ANNOTATIONS, _V1BETA1_KUBELET))):
            marks.settle()
            if marks.entries().keys() - own:
                marks.drop("they are on the object, and not on its nodes", "Add any that your tools need")
        for unread in self._unread():
            unread.drop("Earmark has no such field", "Check that the nodes can do without it")

    def _unread(self) -> Iterator["Field"]:
        if self._steps in self._record.settled or self.value in (None, {}, []):
            return
        if self._steps not in self._record.entered:
            yield self
            return
        for child in self.items() if isinstance(self.value, list) else self.entries().values():
            yield from child._unread()

    def _checked(self, of_type: type[_T]) -> _T | None:
        if isinstance(self.value, dict | list) and len(self.value) > _MAX_ITEMS:
            raise self.malformed(f"may have at most {_MAX_ITEMS:,} items")
        if self.value is None or type(self.value) is of_type:
            return self.value
        hint = "; put quotes around it" if of_type is str and not isinstance(self.value, dict | list) else ""
        raise self.malformed(f"must be {_TYPE_NAMES[of_type]}{hint}")


def name_of(document: Json) -> str:
    metadata = document.get("metadata")
    return str(metadata.get("name") or "") if isinstance(metadata, dict) else ""


def title_of(document: Json) -> str:
    """Return an object's KIND/NAME."""
    return f"{document.get('kind')}/{name_of(document)[:253]}"


def why_refused(model: type[BaseModel], value: Json) -> str | None:
    """Return why Earmark's API would refuse a value, or None if it would not."""
    try:
        parse(model, value)
    except InvalidError as error:
        return str(error)
    return None


def why_pool_refuses(**fields: object) -> str | None:
    """Return why a pool cannot have these fields, or None if it can."""
    why = why_refused(NodePool, {"name": "pool", "className": "class"} | fields)
    return why and f"a pool cannot have it ({why})"
