"""Karpenter's NodePools, EC2NodeClasses and NodeOverlays as Earmark's pools, budgets and overlays."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from earmark.api import labels
from earmark.api.base import DNS_SUBDOMAIN, Json
from earmark.api.instance_type import NodeOverlay
from earmark.karpenter.budgets import budgets_of
from earmark.karpenter.fields import Field, MalformedError, Note, Outcome, name_of, why_refused
from earmark.karpenter.network import Network, network_of, shared_network
from earmark.karpenter.node_class import NodeClass, read_node_class
from earmark.karpenter.node_pool import pool_of
from earmark.karpenter.requirements import read_needs

KINDS = {"NodePool": "karpenter.sh", "NodeOverlay": "karpenter.sh", "EC2NodeClass": "karpenter.k8s.aws"}
"""The kinds that are converted, each with its API group."""
NODE_KINDS = {"NodeClaim": "karpenter.sh", "Node": ""}
"""The kinds whose labels say what runs now."""

_MAX_POOLS = 32
_MAX_BUDGETS = 50
_MAX_NAME = 40
_MAX_OBJECT_NAME = 253
_AWS_CLASSES = ("", "EC2NodeClass", "NodeClass")
"""What a `nodeClassRef` on EKS can name. v1beta1 may leave it out, and the last is EKS Auto Mode's."""


@dataclass
class Conversion:
    """What some of Karpenter's objects come to. The parts are spelt as in manifests, and are valid."""

    pools: dict[str, Json] = field(default_factory=dict)
    """Entries for `nodePools`, by the name of the NodePool."""
    budgets: list[Json] = field(default_factory=list)
    """For `disruption.budgets`."""
    network: Json = field(default_factory=dict)
    """Fields for `cluster.eks`."""
    overlays: list[Json] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    """A NodePool that is not in `pools` has one that says why."""


def is_of(kinds: dict[str, str], document: Json) -> bool:
    """Return whether an object is of one of the kinds, in any version. Other tools have a NodePool too."""
    return kinds.get(str(document.get("kind"))) == str(document.get("apiVersion")).rpartition("/")[0]


def node_labels(documents: Iterable[Json]) -> list[Json]:
    """Return the labels of each Node and NodeClaim."""
    metadata = (document.get("metadata") for document in documents if is_of(NODE_KINDS, document))
    return [found["labels"] for found in metadata if isinstance(found, dict) and isinstance(found.get("labels"), dict)]


def convert(documents: Iterable[Json], *, keep_names: bool = False) -> Conversion:
    """Convert the NodePools, EC2NodeClasses and NodeOverlays among the objects. Of two alike, the later counts.

    Pools get new names, since Karpenter charges a node to the NodePool that its label names. With `keep_names`,
    which is for plans that are never applied, a name changes only if no pool can have it. Nothing is raised: a
    malformed object is left out, with a note that is Invalid.
    """
    return _Converter(list(documents), keep_names).convert()


def pool_names(names: Collection[str], *, keep: bool) -> dict[str, str]:
    """Return a valid and unique name for each NodePool's pool. Unless it is kept, no NodePool has it."""
    chosen = {}
    for name in names:
        wanted = name if keep else f"earmark-{name}"
        valid = re.sub("[^a-z0-9]+", "-", wanted.lower()).strip("-") or "pool"
        is_free = valid == wanted and len(valid) <= _MAX_NAME and (keep or valid not in names)
        chosen[name] = valid if is_free else labels.derived_name(valid, name, limit=_MAX_NAME, digits=6)
    return chosen


def _check_name(name: Field) -> None:
    text = name.required_text()
    if len(text) > _MAX_OBJECT_NAME or not re.fullmatch(DNS_SUBDOMAIN, text):
        raise name.malformed(f"must be up to {_MAX_OBJECT_NAME} lower-case letters, digits, hyphens and dots")


class _Converter:
    """One conversion. An object's notes are kept only if something is made of it."""

    def __init__(self, documents: list[Json], keep_names: bool) -> None:
        self._by_kind: dict[str, dict[str, Json]] = {kind: {} for kind in KINDS}
        for document in sorted((found for found in documents if is_of(KINDS, found)), key=name_of):
            self._by_kind[document["kind"]][name_of(document)] = document
        self._names = pool_names(self._by_kind["NodePool"], keep=keep_names)
        spot_nodes = (found for found in node_labels(documents) if found.get(labels.CAPACITY_TYPE) == "spot")
        self._on_spot = {str(found.get(labels.NODE_POOL)) for found in spot_nodes}
        self._classes: dict[str, tuple[NodeClass, Network, list[Note]]] = {}
        self._used: set[str] = set()
        self._result = Conversion()

    def convert(self) -> Conversion:
        result = self._result
        for kind, add in (
            ("EC2NodeClass", self._read_class),
            ("NodePool", self._add_pool),
            ("NodeOverlay", self._add_overlay),
        ):
            for name, document in self._by_kind[kind].items():
                notes: list[Note] = []
                source = Field.of_object(document, notes)
                try:
                    _check_name(source["metadata"]["name"])
                    add(name, source, notes)
                except MalformedError as error:
                    result.notes.append(error.note)
        result.network = shared_network([self._classes[name][1] for name in sorted(self._used)])
        for name, (node_class, _, notes) in self._classes.items():
            if name not in self._used:
                notes.clear()
                node_class.source.drop("no NodePool that is imported uses it", "Nothing to do")
            result.notes += notes
        result.notes = list(dict.fromkeys(result.notes))
        return result

    def _read_class(self, name: str, source: Field, notes: list[Note]) -> None:
        node_class, network = read_node_class(source), network_of(source)
        source.drop_the_rest()
        self._classes[name] = node_class, network, notes

    def _add_pool(self, name: str, source: Field, notes: list[Note]) -> None:
        result, template = self._result, source["spec"]["template"]["spec"]
        if not template:
            raise template.malformed("required")
        reference, pool = template["nodeClassRef"], None
        if (kind := reference["kind"].text()) not in _AWS_CLASSES:
            source.drop(f"its nodes are of kind {kind[:63]}, and only those on EKS are imported", "Write a pool for it")
        elif len(result.pools) == _MAX_POOLS:
            source.drop(f"a cluster has at most {_MAX_POOLS} pools", "Import only the NodePools that you will move")
        else:
            node_class = self._class_for(reference)
            pool = pool_of(source, self._names[name], node_class, runs_spot=name in self._on_spot)
        if pool is None:
            result.notes.append(notes[-1])
            return
        own = budgets_of(source["spec"], is_only_pool=len(self._names) == 1)
        budgets = [*result.budgets, *(budget for budget in own if budget not in result.budgets)]
        if len(budgets) > _MAX_BUDGETS:
            raise source["spec"]["disruption"].malformed(f"the NodePools have over {_MAX_BUDGETS} different budgets")
        source.drop_the_rest()
        result.pools[name], result.budgets = pool, budgets
        result.notes += notes
        if node_class:
            self._used.add(reference["name"].text())

    def _class_for(self, reference: Field) -> NodeClass | None:
        name, is_auto_mode = reference["name"].text(), reference["kind"].text() == "NodeClass"
        for key in ("group", "apiVersion"):
            reference[key].settle()
        if name in self._by_kind["EC2NodeClass"] and not is_auto_mode:
            if name not in self._classes:
                raise reference.malformed(f"EC2NodeClass {name} is invalid")
            return self._classes[name][0]
        missing = "EKS Auto Mode's NodeClass is not read" if is_auto_mode else "its EC2NodeClass is not in the input"
        reference.note(
            Outcome.NOT_CARRIED,
            f"{missing}, so the pool has Earmark's own image and disk, and the cluster's subnets",
            "Set them by hand" if is_auto_mode else "Import both: kubectl get nodepools,ec2nodeclasses -o yaml",
        )
        return None

    def _add_overlay(self, name: str, source: Field, notes: list[Note]) -> None:
        spec, requirements = source["spec"], []
        for need in read_needs(spec["requirements"]):
            values = [self._names.get(value, value) for value in need.values]
            requirements.append((need._replace(values=values) if need.key == labels.NODE_POOL else need).dump())
        stated = {
            "requirements": requirements,
            "capacity": {key: amount.text() for key, amount in spec["capacity"].entries().items()},
            "price": spec["price"].text(),
            "priceAdjustment": spec["priceAdjustment"].text(),
            "weight": spec["weight"].take(int),
        }
        overlay = {
            "apiVersion": NodeOverlay.names.api_version,
            "kind": NodeOverlay.__name__,
            "metadata": {"name": name},
            "spec": {key: value for key, value in stated.items() if value},
        }
        if why := why_refused(NodeOverlay, overlay):
            raise spec.malformed(why)
        why = "Earmark's overlays apply to every cluster of the fleet"
        source.note(Outcome.CAUTION, why, f"Add a requirement on {labels.POOL} if you have others")
        source.drop_the_rest()
        self._result.overlays.append(overlay)
        self._result.notes += notes
