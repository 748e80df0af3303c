"""The manifests that put Earmark beside Karpenter in one EKS cluster."""

import re
from typing import NamedTuple

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.inference_cluster import InferenceCluster
from earmark.karpenter.convert import Conversion, convert
from earmark.karpenter.fields import Note, Outcome
from earmark.karpenter.identity import Clue, name_clues, region_clues

_UNKNOWN_NAME = "my-cluster"
_UNKNOWN_REGION = "us-east-1"
_MAX_OTHERS = 3


class Imported(NamedTuple):
    """Earmark's manifests for Karpenter's objects."""

    manifests: list[Json]
    pools: dict[str, str]
    """Each pool's name, by the name of its NodePool."""
    notes: list[Note]


def import_objects(documents: list[Json], cluster: str | None = None, region: str | None = None) -> Imported:
    """Return an InferenceCluster that adopts the cluster, and NodeOverlays. What is not given is guessed."""
    conversion = convert(documents)
    if not conversion.pools:
        return Imported(conversion.overlays, {}, conversion.notes)
    names, regions = name_clues(documents), region_clues(documents)
    eks = {"region": region or _first(regions, _UNKNOWN_REGION), "name": cluster or _first(names, _UNKNOWN_NAME)}
    manifest = _cluster(eks, conversion)
    title = f"{manifest['kind']}/{manifest['metadata']['name']}"
    notes = []
    if not cluster:
        notes.append(_guess(title, "name", eks["name"], names, "--cluster"))
    if not region:
        notes.append(_guess(title, "region", eks["region"], regions, "--region"))
    elif other := next((clue for clue in regions if clue.value != region), None):
        why = f"it is {region}, but {other.value} is in {other.source}"
        cure = "Change the zones, subnets, images and reservations to this region's"
        notes.append(Note(title, "spec.cluster.eks.region", Outcome.CAUTION, why, cure))
    pools = {name: pool["name"] for name, pool in conversion.pools.items()}
    why = (
        "a pool's nodes count against its own maxNodeCount and not the NodePool's limits, so together they can be more"
    )
    notes.append(Note(title, "spec.nodePools", Outcome.CAUTION, why, "Lower the limits as you move pods over"))
    notes += [_renaming(name, pool) for name, pool in pools.items()]
    return Imported([manifest, *conversion.overlays], pools, notes + conversion.notes)


def _first(clues: list[Clue], otherwise: str) -> str:
    return clues[0].value if clues else otherwise


def _cluster(eks: Json, conversion: Conversion) -> Json:
    name = re.sub("[^a-z0-9]+", "-", eks["name"].lower())[:63].strip("-")
    spec: Json = {"cluster": {"source": "EKS", "eks": eks | conversion.network}}
    if conversion.budgets:
        spec["disruption"] = {"budgets": conversion.budgets}
    return {
        "apiVersion": InferenceCluster.names.api_version,
        "kind": InferenceCluster.__name__,
        "metadata": {"name": name},
        "spec": spec | {"nodePools": list(conversion.pools.values())},
    }


def _guess(title: str, field: str, value: str, clues: list[Clue], flag: str) -> Note:
    why = f"{value} is taken from {clues[0].source}" if clues else f"nothing in the input says, so {value} stands in"
    if others := list(dict.fromkeys(clue.value for clue in clues if clue.value != value)):
        why += f", though the input also has {', '.join(others[:_MAX_OTHERS])}"
    cure = f"{'If that is wrong, give' if clues else 'Give'} {flag}: it cannot be changed once it is applied"
    return Note(title, f"spec.cluster.eks.{field}", Outcome.GUESSED, why, cure)


def _renaming(name: str, pool: str) -> Note:
    why = (
        f"its pool is named {pool}, because Karpenter counts nodes by {labels.NODE_POOL}."
        f" Pods that select {labels.NODE_POOL}: {name} stay Karpenter's"
    )
    cure = f"To move a pod, have it select {labels.POOL}: {pool} instead"
    return Note(f"NodePool/{name}", "metadata.name", Outcome.CAUTION, why, cure)
