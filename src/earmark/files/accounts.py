"""The saved output of the clouds' command lines, and InstanceType manifests for its prices."""

from collections.abc import Iterable

from earmark.api import labels
from earmark.api.instance_type import InstanceType
from earmark.api.kinds import only
from earmark.audit.prices import Prices
from earmark.files.documents import Document
from earmark.files.manifests import Manifests, is_manifest
from earmark.inventory.records import Records

MAX_BYTES = 2**30
"""EC2 takes about 6 KB to describe an instance."""

_MAX_ERRORS = 20


class SavedAccount:
    def __init__(self, documents: Iterable[Document]) -> None:
        self.records, self.prices, self._manifests = Records(), Prices(), Manifests()
        for each in documents:
            if each.problem:
                self.records.errors.append(f"{each.where}: {each.problem}")
            else:
                (self._manifests if is_manifest(each.content) else self.records).add(each.where, each.content)
        for priced in only(InstanceType, self._manifests.objects.values()):
            if priced.spec.price and labels.FROM_CATALOGUE in priced.metadata.annotations:
                self.prices.listed[None, priced.name] = float(priced.spec.price)
            elif priced.spec.price:
                self.prices.stated[priced.name] = float(priced.spec.price)

    @property
    def errors(self) -> list[str]:
        found = self.records.errors + self._manifests.errors
        return found[:_MAX_ERRORS] + ([f"and {len(found) - _MAX_ERRORS} more"] if found[_MAX_ERRORS:] else [])
