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
    """Builds the launch template and the managed node group for one NodeGroup."""

    group: NodeGroup
    of_class: InferenceClass
    instance_type: Json
    """Its item in DescribeInstanceTypes."""
    reservation: Json | None
    """EC2's record of the reservation. The kind that it gives counts, whatever the manifest says."""

    @property
    def on_block(self) -> bool:
        return self.reservation is not None and is_block(self.reservation)

    @property
    def needs_own_placement_group(self) -> bool:
        """Whether to make a placement group. Reserved machines are already placed, so one could only fail them."""
        return self.group.spec.fabric == "EFA" and self.reservation is None

    def template(self, tags: dict[str, str], security_group: str, placement_group: str) -> Json:
        """Return the launch template's data."""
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
        """Return one network interface for each EFA adapter of the instance type."""
        network = self.instance_type.get("NetworkInfo", {})
        if not network.get("EfaSupported"):
            raise CloudError("Refused", f"the pool asks for EFA, which {self.group.spec.instance_type} lacks")
        adapters = network.get("EfaInfo", {}).get("MaximumEfaInterfaces", 1)
        # On a type with more cards than adapters, the first card is the one without.
        if 1 < adapters < network.get("MaximumNetworkCards", 1):
            kinds = ["interface"] + ["efa-only"] * adapters
        else:
            kinds = ["efa"] + ["efa-only"] * (adapters - 1)
        return [
            {"NetworkCardIndex": card, "DeviceIndex": min(card, 1), "InterfaceType": kind, "Groups": [security_group]}
            for card, kind in enumerate(kinds)
        ]

    def node_group(self) -> Json:
        """Return the fields of CreateNodegroup that depend on the NodeGroup.

        The group starts empty, since a shortage while it is being made would leave it failed for good.
        """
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
        gpus = self.instance_type.get("GpuInfo", {}).get("Gpus", [])
        nvidia = any(gpu.get("Manufacturer") == "NVIDIA" for gpu in gpus)
        flavour = "NVIDIA" if nvidia else "NEURON" if "NeuronInfo" in self.instance_type else "STANDARD"
        return f"AL2023_{'ARM_64' if arm else 'x86_64'}_{flavour}"


def labels_of(group: NodeGroup, of_class: InferenceClass, *, on_block: bool) -> dict[str, str]:
    """Return the labels of the group's nodes, or raise if EKS would refuse one."""
    labels = node_labels(group, of_class, block=on_block)
    for key, value in labels.items():
        if len(key) > 63 or not value:
            raise CloudError("Refused", f"label {key}: EKS takes no empty value, and no key over 63 characters")
    return labels


def taints_of(group: NodeGroup, of_class: InferenceClass) -> list[Json]:
    """Return the taints of the group's nodes, in EKS's spelling."""
    return [taint | {"effect": _EFFECTS[taint["effect"]]} for taint in node_taints(group, of_class)]


def changes(found: Json, group: NodeGroup, of_class: InferenceClass) -> Json:
    """Return the fields of UpdateNodegroupConfig that bring the labels and taints up to date, if any are needed.

    It never sets a size, which EKS knows later than Auto Scaling does.
    """
    labels = labels_of(group, of_class, on_block=found["capacityType"] == "CAPACITY_BLOCK")
    edits = {
        "labels": _label_edits(found.get("labels", {}), labels),
        "taints": _taint_edits(found.get("taints", []), taints_of(group, of_class)),
    }
    return _without_empty({field: _without_empty(edit) for field, edit in edits.items()})


def _without_empty(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}


def _label_edits(present: dict[str, str], wanted: dict[str, str]) -> Json:
    return {
        "addOrUpdateLabels": {key: value for key, value in wanted.items() if present.get(key) != value},
        "removeLabels": sorted(present.keys() - wanted.keys()),
    }


def _taint_edits(present: list[Json], wanted: list[Json]) -> Json:
    def by_identity(taints: list[Json]) -> dict[tuple[str, str], Json]:
        return {(taint["key"], taint["effect"]): taint | {"value": taint.get("value") or ""} for taint in taints}

    old, new = by_identity(present), by_identity(wanted)
    return {
        "addOrUpdateTaints": [taint for identity, taint in new.items() if old.get(identity) != taint],
        "removeTaints": [taint for identity, taint in old.items() if identity not in new],
    }
