"""What is asked of EC2 and EKS for one NodeGroup."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from earmark.api.base import Json
from earmark.api.inference_class import InferenceClass
from earmark.api.labels import EKS_NODE_GROUP
from earmark.api.node_group import NodeGroup
from earmark.api.node_template import NodeTemplate
from earmark.api.platform_labels import EKS_CAPACITY_TYPE, EKS_IMAGE, eks_capacity_type
from earmark.clouds.aws import user_data
from earmark.clouds.aws.images import ami_type
from earmark.clouds.aws.reservations import is_block
from earmark.clouds.aws.session import tag_specifications
from earmark.clouds.cloud import CloudError
from earmark.workloads.nodes import node_labels, node_taints

MAX_GROUP_NODES = 450

_EFFECTS = {"NoSchedule": "NO_SCHEDULE", "NoExecute": "NO_EXECUTE"}


def common_template(name: str, tags: dict[str, str], security_groups: Sequence[str]) -> Json:
    """Return the launch template data that every node gets. With no security groups, EKS gives it the cluster's."""
    return {
        # One hop, so that a tenant's pod cannot borrow the node's role.
        "MetadataOptions": {"HttpTokens": "required", "HttpPutResponseHopLimit": 1},
        "TagSpecifications": tag_specifications({"Name": name} | tags, "instance", "volume", "network-interface"),
    } | ({"SecurityGroupIds": list(security_groups)} if security_groups else {})


@dataclass(frozen=True)
class Launch:
    """Builds the launch template and the managed node group for one NodeGroup."""

    group: NodeGroup
    of_class: InferenceClass
    instance_type: Json
    """Its item in DescribeInstanceTypes."""
    reservation: Json | None
    """EC2's record of the reservation. The kind that it gives counts, whatever the manifest says."""
    settings: NodeTemplate = field(default_factory=NodeTemplate)
    image: Json | None = None
    """EC2's record of the image, unless that is one of EKS's own."""
    security_groups: Sequence[str] = ()
    """All that the nodes get, if the user has stated any."""

    @property
    def on_block(self) -> bool:
        return self.reservation is not None and is_block(self.reservation)

    @property
    def _capacity_type(self) -> str:
        return eks_capacity_type(self.group.spec.capacity_type, is_block=self.on_block)

    @property
    def needs_own_placement_group(self) -> bool:
        """Whether to make a placement group. Reserved machines are already placed, so one could only fail them."""
        return self.group.spec.fabric == "EFA" and self.reservation is None

    def template(self, tags: dict[str, str], security_group: str, placement_group: str) -> Json:
        """Return the launch template's data, but for its user data. `security_group` is the cluster's own."""
        spec, provisioning = self.group.spec, self.of_class.spec.provisioning
        assert provisioning
        assert provisioning.eks
        size = self.settings.disk_size_gb or provisioning.eks.disk_size_gb
        disk = {"VolumeSize": size, "VolumeType": "gp3", "Encrypted": True, "DeleteOnTermination": True}
        device = self.image["RootDeviceName"] if self.image else "/dev/xvda"
        data = common_template(self.group.name, tags, self.security_groups)
        data["BlockDeviceMappings"] = [{"DeviceName": device, "Ebs": disk}]
        if self.image:
            data["ImageId"] = self.image["ImageId"]
        if spec.capacity_type != "spot":
            data["InstanceType"] = spec.instance_type
            data["CapacityReservationSpecification"] = self._preference()
        if self.on_block:
            data["InstanceMarketOptions"] = {"MarketType": "capacity-block"}
        if placement := self._placement(placement_group):
            data["Placement"] = placement
        if spec.fabric == "EFA":
            data["NetworkInterfaces"] = self._interfaces(data.pop("SecurityGroupIds", [security_group]))
        return data

    def user_data(self, eks: Json, name: str) -> str | None:
        """Return the launch template's user data, if the node group of this name needs any.

        Startup taints are only here, because EKS would put those of the node group back on running nodes.
        """
        labels: dict[str, str] = {}
        cluster: Json = {}
        taints = [taint.dump() for taint in self.settings.startup_taints]
        if self.image:  # EKS tells such a node nothing.
            cluster = user_data.cluster_settings(eks)
            labels = labels_of(self.group, self.of_class, on_block=self.on_block) | {
                EKS_NODE_GROUP: name,
                EKS_IMAGE: self.image["ImageId"],
                EKS_CAPACITY_TYPE: self._capacity_type,
            }
        if self.image or taints:  # The kubelet does not start with two taints of one key and effect.
            taints = list(_by_identity([*node_taints(self.group, self.of_class), *taints]).values())
        kubelet = user_data.kubelet_settings(self.settings.kubelet, labels, taints)
        return user_data.archive(self.settings.user_data, _without_empty({"cluster": cluster, "kubelet": kubelet}))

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

    def _interfaces(self, security_groups: list[str]) -> list[Json]:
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
            {"NetworkCardIndex": card, "DeviceIndex": min(card, 1), "InterfaceType": kind, "Groups": security_groups}
            for card, kind in enumerate(kinds)
        ]

    def node_group(self) -> Json:
        """Return the fields of CreateNodegroup that depend on the NodeGroup.

        The group starts empty, since a shortage while it is being made would leave it failed for good.
        """
        spec = self.group.spec
        spot = spec.capacity_type == "spot"
        return {
            **self._image_fields(),
            "capacityType": self._capacity_type,
            "scalingConfig": {"minSize": 0, "desiredSize": 0, "maxSize": MAX_GROUP_NODES},
            # By default an upgrade launches spare nodes first, which a full reservation does not have.
            "updateConfig": {"maxUnavailable": 1, "updateStrategy": "MINIMAL" if self.reservation else "DEFAULT"},
            "labels": labels_of(self.group, self.of_class, on_block=self.on_block),
            "taints": taints_of(self.group, self.of_class),
        } | ({"instanceTypes": [spec.instance_type]} if spot else {})

    def _image_fields(self) -> Json:
        if self.image:  # EKS refuses both fields beside an image, and then reports the type as CUSTOM.
            return {}
        return _without_empty({"amiType": ami_type(self.instance_type), "releaseVersion": self.settings.image})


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
    return _without_empty({name: _without_empty(edit) for name, edit in edits.items()})


def _without_empty(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}


def _label_edits(present: dict[str, str], wanted: dict[str, str]) -> Json:
    return {
        "addOrUpdateLabels": {key: value for key, value in wanted.items() if present.get(key) != value},
        "removeLabels": sorted(present.keys() - wanted.keys()),
    }


def _by_identity(taints: list[Json]) -> dict[tuple[str, str], Json]:
    return {(taint["key"], taint["effect"]): taint | {"value": taint.get("value") or ""} for taint in taints}


def _taint_edits(present: list[Json], wanted: list[Json]) -> Json:
    old, new = _by_identity(present), _by_identity(wanted)
    return {
        "addOrUpdateTaints": [taint for identity, taint in new.items() if old.get(identity) != taint],
        "removeTaints": [taint for identity, taint in old.items() if identity not in new],
    }
