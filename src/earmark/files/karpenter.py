"""Karpenter's objects from files, imported."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from earmark.api.base import Json
from earmark.files.documents import Document
from earmark.files.manifests import objects_in
from earmark.files.misspellings import meant_kind
from earmark.files.unread import Unread
from earmark.inventory.records import is_cloud_output
from earmark.karpenter.convert import KINDS, NODE_KINDS, is_of
from earmark.karpenter.fields import Note, Outcome, title_of
from earmark.karpenter.manifests import import_objects

_SAVE = "save them with: kubectl get nodepools,ec2nodeclasses -o yaml"
_ALPHA_KINDS = ("Provisioner", "AWSNodeTemplate", "Machine")


@dataclass
class Import:
    """What `earmark import` makes of some files."""

    manifests: list[Json] = field(default_factory=list)
    """There are none if there is an error, since applying a cluster without one of its pools removes that pool."""
    pools: dict[str, str] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    unread: list[Unread] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def report(self) -> Json:
        """Return what `earmark import -o json` prints, which is a List that kubectl applies."""
        return {
            "apiVersion": "v1",
            "kind": "List",
            "items": self.manifests,
            "pools": self.pools,
            "notes": [note._asdict() for note in self.notes],
            "unread": [entry._asdict() for entry in self.unread],
            "errors": self.errors,
        }


def import_documents(documents: Iterable[Document], cluster: str | None, region: str | None) -> Import:
    """Import the NodePools, EC2NodeClasses and NodeOverlays in the documents."""
    result = Import()
    by_title, nodes = _gather(documents, result)
    imported = import_objects([*(found.content for found in by_title.values()), *nodes], cluster, region)
    for note in imported.notes:
        if note.outcome is Outcome.INVALID:
            result.errors.append(f"{by_title[note.object].where}: {note.object}: {note.path}: {note.why}")
        else:
            result.notes.append(note)
    if not (imported.manifests or result.errors):
        has_pools = any(found.content["kind"] == "NodePool" for found in by_title.values())
        result.errors.append("no NodePool can be imported" if has_pools else f"the input has no NodePool; {_SAVE}")
    if not result.errors:
        result.manifests, result.pools = imported.manifests, imported.pools
    return result


def _gather(documents: Iterable[Document], result: Import) -> tuple[dict[str, Document], list[Json]]:
    """Return the objects to import by title, and the Nodes and NodeClaims. The rest is reported in the result."""
    by_title: dict[str, Document] = {}
    nodes: list[Json] = []
    manifests = []
    for document in documents:
        # The folder that `earmark savings` reads also has these.
        if document.content and is_cloud_output(document.content):
            result.unread.append(Unread("file", "", "", document.where, "import does not read a cloud's lists"))
        else:
            manifests.append(document)
    for found in (found for document in manifests for found in objects_in(document)):
        if found.problem:
            result.errors.append(f"{found.where}: {found.problem}")
        elif is_of(NODE_KINDS, found.content):
            nodes.append(found.content)
        elif is_of(KINDS, found.content):
            title = title_of(found.content)
            if (earlier := by_title.get(title)) and earlier.content != found.content:
                result.unread.append(Unread.of(earlier.where, earlier.content, f"{found.where} replaces it"))
                if "status" in earlier.content:
                    found = Document(found.where, {"status": earlier.content["status"]} | found.content)
            by_title[title] = found
        elif misspelling := _misspelling(found.content):
            result.errors.append(f"{found.where}: {title_of(found.content)}: {misspelling}")
        else:
            result.unread.append(Unread.of(found.where, found.content, _why_unread(found.content)))
    return by_title, nodes


def _misspelling(document: Json) -> str | None:
    """Return what is wrong with an object that looks like one of Karpenter's. Skipping it would lose a pool."""
    kind, group = document["kind"], str(document.get("apiVersion")).rpartition("/")[0].lower()
    if "." in group and "karpenter" not in group:
        return None
    if kind in KINDS:
        return f"apiVersion: must be in the group {KINDS[kind]}"
    return f"kind: unknown; did you mean {meant}?" if (meant := meant_kind(kind, KINDS)) else None


def _why_unread(document: Json) -> str:
    if document["kind"] in _ALPHA_KINDS and "karpenter" in str(document.get("apiVersion")):
        return "this is from before Karpenter 0.32; convert it with karpenter-convert first"
    return "import reads Karpenter's NodePools, EC2NodeClasses and NodeOverlays"
