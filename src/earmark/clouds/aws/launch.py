"""What is asked of EC2 and EKS for one NodeGroup."""

from dataclasses import dataclass

from earmark.api.base import Json
from earmark.api.inference_class import InferenceClass
from earmark.api.node_group import NodeGroup
from earmark.clouds.aws.reservations import is_block
from earmark.clouds.aws.session import tag_specifications
from earmark.clouds.cloud import CloudError
from earmark.workloads.nodes import node_labels, node_taints

MAX_GROUP_NODES = 450

_EFFECTS = {"NoSchedule": "NO_SCHEDULE", "NoExecute": "NO_EXECUTE"}


@dataclass(frozen=True)
class Launch:
    group: NodeGroup
    of_class: InferenceClass
    instance_type: Json
    """As DescribeInstanceTypes gives it."""
    reservation: Json | None
    """As EC2 gives it. Its kind there is what counts, whatever the manifest says."""

    @property
    def on_block(self) -> bool:
        return self.reservation is not None and is_block(self.reservation)

    @property
    def needs_own_placement_group(self) -> bool:
        """A reservation's machines are already where they are, so a new group could only make their launch fail."""
        return self.group.spec.fabric == "EFA" and self.reservation is None

    def template(self, tags: dict[str, str], security_group: str, placement_group: str) -> Json:
        spec, provisioning = self.group.spec, self.of_class.spec.provisioning
        assert provisioning
        assert provisioning.eks
        disk = {"VolumeSize": provisioning.eks.disk_size_gb, "VolumeType": "gp3", "Encrypted": True}
        data: Json = {
            "BlockDeviceMappings": [{"DeviceName": "/dev/xvda", "Ebs": disk | {"DeleteOnTermination": True}}],
            # One hop, so that a tenant's pod cannot borrow the node's role.
            "MetadataOptions": {"HttpTokens": "required", "HttpPutResponseHopLimit": 1},
            "TagSpecifications": tag_specifications(tags | {"Name": self.group.name}, "instance", "volume"),
        }
        if spec.capacity_type != "spot":
            data["InstanceType"] = spec.instance_type
            data["CapacityReservationSpecification"] = self._preference()
        if self.on_block:
            data["InstanceMarketOptions"] = {"MarketType": "capacity-block"}
        if placement := self._placement(placement_group):
            data["Placement"] = placement
        if spec.fabric == "EFA":
            data["NetworkInterfaces"] = self._interfaces(security_group)
        return data

    def _preference(self) -> Json:
        if self.reservation:
            return {
                "CapacityReservationPreference": "capacity-reservations-only",
                "CapacityReservationTarget": {"CapacityReservationId": self.reservation["CapacityReservationId"]},
            }
        return {"CapacityReservationPreference": "none" if self.group.spec.open_reservations == "Ignore" else "open"}

    def _placement(self, own_group: str) -> Json:
        if self.reservation is None:
            return {"GroupName": own_group} if self.needs_own_placement_group else {}
        placement = {"Tenancy": "dedicated"} if self.reservation.get("Tenancy") == "dedicated" else {}
        if named := self.reservation.get("PlacementGroupArn", "").partition("/")[2]:
            placement["GroupId" if named.startswith("pg-") else "GroupName"] = named
        return placement

    def _interfaces(self, security_group: str) -> list[Json]:
        network = self.instance_type.get("NetworkInfo", {})
        if not network.get("EfaSupported"):
            raise CloudError("Refused", f"the pool asks for EFA, which {self.group.spec.instance_type} lacks")
        adapters = network.get("EfaInfo", {}).get("MaximumEfaInterfaces", 1)
        # On a type with more cards than adapters, the first card is the one without.
        plain = 1 < adapters < network.get("MaximumNetworkCards", 1)
        kinds = [*(["interface", "efa-only"] if plain else ["efa"]), *["efa-only"] * (adapters - 1)]
        return [
            {"NetworkCardIndex": card, "DeviceIndex": min(card, 1), "InterfaceType": kind, "Groups": [security_group]}
            for card, kind in enumerate(kinds)
        ]

    def node_group(self) -> Json:
        """Empty at first, since a shortage while it is being made would leave it failed for good."""
        spec = self.group.spec
        spot = spec.capacity_type == "spot"
        return {
            "amiType": self._ami_type(),
            "capacityType": "SPOT" if spot else "CAPACITY_BLOCK" if self.on_block else "ON_DEMAND",
            "scalingConfig": {"minSize": 0, "desiredSize": 0, "maxSize": MAX_GROUP_NODES},
            # By default an upgrade launches spare nodes first, which a full reservation does not have.
            "updateConfig": {"maxUnavailable": 1, "updateStrategy": "MINIMAL" if self.reservation else "DEFAULT"},
            "labels": labels_of(self.group, self.of_class, on_block=self.on_block),
            "taints": taints_of(self.group, self.of_class),
        } | ({"instanceTypes": [spec.instance_type]} if spot else {})

    def _ami_type(self) -> str:
        arm = "arm64" in self.instance_type.get("ProcessorInfo", {}).get("SupportedArchitectures", [])
        nvidia = any(
            each.get("Manufacturer") == "NVIDIA" for each in self.instance_type.get("GpuInfo", {}).get("Gpus", [])
        )
        flavour = "NVIDIA" if nvidia else "NEURON" if "NeuronInfo" in self.instance_type else "STANDARD"
        return f"AL2023_{'ARM_64' if arm else 'x86_64'}_{flavour}"


def labels_of(group: NodeGroup, of_class: InferenceClass, *, on_block: bool) -> dict[str, str]:
    marks = node_labels(group, of_class, block=on_block)
    for key, value in marks.items():
        if len(key) > 63 or not value:
            raise CloudError("Refused", f"label {key}: EKS takes no empty value, and no key over 63 characters")
    return marks


def taints_of(group: NodeGroup, of_class: InferenceClass) -> list[Json]:
    return [each | {"effect": _EFFECTS[each["effect"]]} for each in node_taints(group, of_class)]


def changes(found: Json, group: NodeGroup, of_class: InferenceClass) -> Json:
    """What UpdateNodegroupConfig needs. Never a size, which EKS knows later than Auto Scaling does."""
    had, want = found.get("labels", {}), labels_of(group, of_class, on_block=found["capacityType"] == "CAPACITY_BLOCK")
    old, new = (
        {(each["key"], each["effect"]): each.get("value") or "" for each in taints}
        for taints in (found.get("taints", []), taints_of(group, of_class))
    )
    edits: dict[str, Json] = {
        "labels": {
            "addOrUpdateLabels": {key: value for key, value in want.items() if had.get(key) != value},
            "removeLabels": sorted(had.keys() - want.keys()),
        },
        "taints": {
            "addOrUpdateTaints": [
                {"key": k, "effect": e, "value": v} for (k, e), v in new.items() if old.get((k, e)) != v
            ],
            "removeTaints": [{"key": k, "effect": e, "value": v} for (k, e), v in old.items() if (k, e) not in new],
        },
    }
    return {name: {k: v for k, v in parts.items() if v} for name, parts in edits.items() if any(parts.values())}
