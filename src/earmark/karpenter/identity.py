"""The name and the region of the EKS cluster that some of Karpenter's objects are from. None of them states either."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from earmark.api import labels
from earmark.api.base import Json
from earmark.karpenter.convert import KINDS, is_of, node_labels
from earmark.karpenter.fields import title_of

CLUSTER_NAME = r"[A-Za-z0-9][-A-Za-z0-9_]{0,99}"
REGION = r"[a-z]{2,4}(?:-[a-z]{1,12}){1,2}-[0-9]{1,2}"

_NAME_TAGS = ("aws:eks:cluster-name", "eks:cluster-name", "alpha.eksctl.io/cluster-name")
_PLACE_LABELS = (labels.REGION, labels.ZONE)


class Clue(NamedTuple):
    """A value that the input suggests, and where."""

    value: str
    source: str


def name_clues(documents: list[Json]) -> list[Clue]:
    """Return what the cluster may be called, the surest first."""
    ranked = [
        (rank, Clue(match[1], f"{path} of {title_of(document)}"))
        for document in documents
        if is_of(KINDS, document)
        for rank, path, pattern, text in _name_candidates(document)
        if (match := re.fullmatch(pattern.format(f"({CLUSTER_NAME})"), str(text)))
    ]
    return [clue for _, clue in sorted(ranked)]


def _name_candidates(node_class: Json) -> Iterator[tuple[int, str, str, object]]:
    """Yield each text that can hold the name, after its rank, its path, and a pattern with {} for the name."""
    spec = node_class.get("spec")
    if not any(_at(spec, "instanceProfile")):  # Karpenter names the profile that it makes after the cluster.
        for profile in _at(node_class, "status", "instanceProfile"):
            yield 0, "status.instanceProfile", "{}_[0-9]+", profile
    for path in (("subnetSelectorTerms", "tags"), ("securityGroupSelectorTerms", "tags"), ("tags",)):
        for tags in _at(spec, *path):
            for key, value in tags.items() if isinstance(tags, dict) else ():
                yield 1, f"a tag in spec.{path[0]}", "kubernetes.io/cluster/{}", key
                if key in _NAME_TAGS or (key == labels.DISCOVERY_TAG and str(value).lower() != "true"):
                    yield 1 if key in _NAME_TAGS else 2, f"the tag {key} in spec.{path[0]}", "{}", value
    for role in _at(spec, "role"):
        yield 3, "spec.role", "KarpenterNodeRole-{}", role
    for profile in _at(spec, "instanceProfile"):
        yield 3, "spec.instanceProfile", "KarpenterNodeInstanceProfile-{}", profile


def region_clues(documents: list[Json]) -> list[Clue]:
    """Return the regions that the input names, by themselves or in a zone or an ARN, the surest first."""
    candidates = [
        (0, "the labels of the nodes", found.get(key)) for found in node_labels(documents) for key in _PLACE_LABELS
    ]
    for document in documents:
        if is_of(KINDS, document):
            candidates += [(rank, f"{path} of {title_of(document)}", text) for rank, path, text in _places(document)]
    ranked = {
        (rank, Clue(match[1], source))
        for rank, source, text in candidates
        if (match := re.match(f"(?:arn:[-a-z]+:kms:)?({REGION})", str(text)))
    }
    return [clue for _, clue in sorted(ranked)]


def _places(document: Json) -> Iterator[tuple[int, str, object]]:
    for path in (("status", "subnets", "zone"), ("status", "capacityReservations", "availabilityZone")):
        yield from ((0, ".".join(path[:2]), zone) for zone in _at(document, *path))
    for key in _PLACE_LABELS:
        for value in _at(document, "spec", "template", "metadata", "labels", key):
            yield 1, "the labels", value
    for requirement in _at(document, "spec", "template", "spec", "requirements"):
        if isinstance(requirement, dict) and str(requirement.get("key")).endswith(("/zone", "/region")):
            yield from ((1, "the requirements", value) for value in _at(requirement, "values"))
    for arn in _at(document, "spec", "blockDeviceMappings", "ebs", "kmsKeyID"):
        yield 2, "the KMS key", arn


def _at(value: Any, *path: str) -> Iterator[Any]:
    """Yield what is at a path, going through each item of any list on the way."""
    for item in value if isinstance(value, list) else [value]:
        if not path:
            yield from [] if item is None else [item]
        elif isinstance(item, dict):
            yield from _at(item.get(path[0]), *path[1:])
