"""An EC2NodeClass, as settings of the pools that use it."""

import re
from dataclasses import dataclass

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.kubelet import Kubelet
from earmark.api.node_pool import ReservationSelectorTerm
from earmark.karpenter.fields import Field, Outcome, why_pool_refuses, why_refused
from earmark.karpenter.images import Image, image_of
from earmark.karpenter.requirements import NODE_CLASS

_DEFAULT_DISK_GB = 20
_LEAST_DISK_GB = 10
_OWNERSHIP_TAGS = ("karpenter.sh/nodeclaim", "karpenter.sh/managed-by", "karpenter.sh/provisioner-name")
"""Those that Karpenter goes by, apart from the ones that a pool refuses."""
_METADATA_OPTIONS = {
    "httpEndpoint": "enabled",
    "httpProtocolIPv6": "disabled",
    "httpPutResponseHopLimit": 1,
    "httpTokens": "required",
}
_METADATA_WHY = "Earmark's nodes serve IMDSv2 over IPv4 for one hop, so pods cannot borrow the node's role"
_METADATA_CURE = "Give pods a role of their own, with EKS Pod Identity or IRSA"
_ROOT_VOLUME = {"volumeType": "gp3", "encrypted": True, "deleteOnTermination": True}
_KUBELET_FIELDS = [field.alias for field in Kubelet.model_fields.values()]
_OWN_ROLE = (
    "Earmark makes a role of its own, because EKS can take a shared role's access away when a node group is deleted",
    "If the nodes need more than the standard policies, make another role and name it in cluster.eks.nodeRoleArn",
)
_NOT_CARRIED = {
    "role": _OWN_ROLE,
    "instanceProfile": _OWN_ROLE,
    "associatePublicIPAddress": ("each subnet's own setting decides", "Check the subnets in cluster.eks.subnetIds"),
    "instanceStorePolicy": (
        "local disks are left unmounted, so images and ephemeral storage use the root volume",
        "Raise diskSizeGb, or set instance.localStorage.strategy in a NodeConfig in userData",
    ),
    "networkInterfaces": ("a pool cannot list interfaces", "For EFA, set fabric: {type: EFA} on the pool"),
    "placementGroupSelector": (
        "a pool cannot name a placement group",
        "Use a reservation that is in the group, or fabric: {type: EFA} to have Earmark make one",
    ),
}


@dataclass(frozen=True)
class NodeClass:
    """What has been read of an EC2NodeClass."""

    source: Field
    settings: Json
    """Fields for each pool that uses it."""
    image: Image
    reservation_terms: list[Json]
    zones: list[tuple[str, str]]
    """The name and the id of each zone in which it has a subnet, if its status says."""


def read_node_class(source: Field) -> NodeClass:
    """Read an EC2NodeClass, apart from its subnets and security groups. Raises MalformedError."""
    spec = source["spec"]
    if not spec:
        raise spec.malformed("required")
    image = image_of(source)
    settings = {
        "diskSizeGb": _disk_size(spec, image),
        "kubelet": kubelet_of(spec["kubelet"]),
        "userData": _user_data(spec["userData"], image),
        "tags": _tags(spec["tags"]),
    }
    for name, (why, cure) in _NOT_CARRIED.items():
        spec[name].drop(why, cure)
    spec["detailedMonitoring"].drop_unless(False, "nodes get basic monitoring", "Turn it on in EC2 if you need it")
    options = spec["metadataOptions"]
    for name, same in _METADATA_OPTIONS.items():
        options[name].drop_unless(same, _METADATA_WHY, _METADATA_CURE)
    if not options and source["apiVersion"].text().endswith("/v1beta1"):
        options.note(Outcome.NOT_CARRIED, f"v1beta1 allows two hops by default. {_METADATA_WHY}", _METADATA_CURE)
    subnets = source["status"]["subnets"].items()
    return NodeClass(
        source,
        {name: value for name, value in settings.items() if value},
        image,
        [_reservation_term(term) for term in spec["capacityReservationSelectorTerms"].items()],
        [(zone, subnet["zoneID"].text()) for subnet in subnets if (zone := subnet["zone"].text())],
    )


def kubelet_of(kubelet: Field) -> Json:
    """Return the kubelet settings that a pool can have, and name the others."""
    waiting = {name: setting for name, setting in kubelet.entries().items() if name in _KUBELET_FIELDS}
    values = {name: _with_text_amounts(setting.value) for name, setting in waiting.items()}
    kept = {} if why_refused(Kubelet, values) else values
    for _ in range(2):  # Some settings are valid only beside another.
        for name, value in values.items():
            if not why_refused(Kubelet, kept | {name: value}):
                kept = kept | {name: value}
    for name, setting in waiting.items():
        setting.settle()
        if name not in kept:
            why = why_pool_refuses(kubelet=kept | {name: values[name]})
            setting.drop(f"{why}", "Set it in a NodeConfig in userData")
    return kept


def _with_text_amounts(value: object) -> object:
    return {key: str(amount) for key, amount in value.items()} if isinstance(value, dict) else value


def _tags(tags: Field) -> dict[str, str]:
    kept: dict[str, str] = {}
    for key, tag in tags.entries().items():
        value = tag.text()
        if key in _OWNERSHIP_TAGS:
            tag.drop("Karpenter tells its own instances by this tag", "Nothing to do")
        elif why := why_pool_refuses(tags=kept | {key: value}):
            tag.drop(why, "Use another key, if the tag is yours")
        else:
            kept[key] = value
    return kept


def _user_data(user_data: Field, image: Image) -> str | None:
    text = user_data.text()
    if not text.strip():
        return None
    if not image.uses_nodeadm:
        why = "it was written for another operating system than Amazon Linux 2023"
        user_data.drop(why, "Rewrite it as a script or a NodeConfig, in the pool's userData")
    elif re.search(f"--register-with-taints|karpenter.sh/unregistered|{labels.NODE_POOL}|{NODE_CLASS}", text):
        why = "it sets taints, or names a label by which Karpenter tells its own nodes"
        user_data.drop(why, "Copy the rest to the pool's userData, and the taints to taints or startupTaints")
    elif refusal := why_pool_refuses(userData=text):
        user_data.drop(refusal, "Have a short script download the rest")
    else:
        return text
    return None


def _disk_size(spec: Field, image: Image) -> int | None:
    """Return the size of the volume that holds images and ephemeral storage, which is a pool's only one."""
    mappings = spec["blockDeviceMappings"].items()
    if not mappings:
        # With local disks in use, the default is far less than the pods have.
        return None if spec["instanceStorePolicy"] or not image.is_of_eks else _DEFAULT_DISK_GB
    devices = ["/dev/xvdb"] * (image.family == "bottlerocket") + ["/dev/xvda", "/dev/sda1"]
    marked = [mapping for mapping in mappings if mapping["rootVolume"].take(bool)]
    named = [mapping for device in devices for mapping in mappings if mapping["deviceName"].text() == device]
    root = next(iter(marked + named), None)
    for mapping in mappings:
        if mapping is not root:
            mapping.drop("a node has only its root volume", "Add its size to diskSizeGb, or use a PersistentVolume")
    if root is None:
        return None
    why = "the root volume is gp3 with the default speed, encrypted with the account's default key, and is deleted"
    for name, setting in root["ebs"].entries().items():
        if name != "volumeSize":
            setting.drop_unless(_ROOT_VOLUME.get(name), f"{why} with its node", "Check that this is enough")
    if not (size := root["ebs"]["volumeSize"]):
        return None
    gibibytes = -(-size.amount() // (1000 * 2**30))
    if gibibytes < _LEAST_DISK_GB:
        size.note(Outcome.APPROXIMATE, f"a pool's disk has at least {_LEAST_DISK_GB} GiB", "Nothing to do")
        return _LEAST_DISK_GB
    if refusal := why_pool_refuses(diskSizeGb=gibibytes):
        raise size.malformed(refusal)
    return gibibytes


def _reservation_term(term: Field) -> Json:
    stated: Json = {name: term[name].text() for name in ("id", "ownerID", "instanceMatchCriteria")}
    stated["tags"] = {key: tag.text() for key, tag in term["tags"].entries().items()}
    kept = {name: value for name, value in stated.items() if value}
    for name in term.entries().keys() - stated.keys():
        why = "Earmark cannot select by this, so the term selects more reservations than it did"
        term[name].drop(why, "Select them by id or by tags")
    if refusal := why_refused(ReservationSelectorTerm, kept):
        raise term.malformed(refusal)
    return kept
