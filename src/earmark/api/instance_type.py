"""The two kinds that correct the catalogue of instance types."""

from typing import Annotated

from pydantic import Field, StringConstraints

from earmark.api.base import Column, LabelValue, Model, Names, Price, Quantity, Resource, ShortName, Status
from earmark.api.labels import INSTANCE_FACT, NVIDIA_GPU
from earmark.api.node_pool import CapacityType, Requirement
from earmark.api.rules import Rule, key_syntax

_FACT = "[a-z]([-a-z]{0,40}[a-z])?=([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?"
_ADJUSTMENT = r"^([-+][0-9]{1,6}(\.[0-9]{1,12})?|\+[0-9]{1,6}(\.[0-9]{1,12})?%|-[0-9]{1,2}(\.[0-9]{1,12})?%|-100%)$"

DETAILED_FACTS = (
    "accelerator-count",
    "accelerator-manufacturer",
    "accelerator-name",
    "cpu-manufacturer",
    "cpu-sustained-clock-speed-mhz",
    "ebs-bandwidth",
    "encryption-in-transit-supported",
    "hypervisor",
    "local-nvme",
    "network-bandwidth",
)
"""What EC2 says of a type, and release 0.1 did not record. Each follows `INSTANCE_FACT` in a label's key."""


class InstanceTypeSpec(Model):
    """The capacity, prices and labels of an instance type."""

    rules = (key_syntax("labels"), key_syntax("capacity"))

    capacity: dict[str, Quantity] = Field({}, max_length=64, description="What pods can use on one node.")
    price: Price | None = Field(None, description="On-demand, per hour.")
    spot_price: Price | None = None
    labels: dict[str, LabelValue] = Field({}, max_length=64)
    fallback_zones: list[ShortName] | None = Field(
        None,
        max_length=64,
        description="Tried in turn by a pool that lists no zones, when its usual one has no capacity.",
    )
    zone_ids: dict[str, LabelValue] | None = Field(
        None, max_length=64, description="For EC2: the id of each zone, by the account's name for it."
    )
    facts: Annotated[str, StringConstraints(max_length=2048, pattern=f"^{_FACT}(,{_FACT})*$")] | None = Field(
        None,
        description="More labels under `karpenter.k8s.aws/instance-`, in the short form that keeps a cluster's status"
        " small: `hypervisor=nitro,local-nvme=150`.",
    )

    @property
    def all_labels(self) -> dict[str, str]:
        """Its `labels`, and those in its `facts`."""
        pairs = (fact.partition("=") for fact in self.facts.split(",")) if self.facts else ()
        return {INSTANCE_FACT + name: value for name, _, value in pairs} | self.labels

    def shortened(self) -> "InstanceTypeSpec":
        """Return a copy for a cluster's status, which has up to a thousand and states the zones' ids once."""
        rest = self.all_labels
        facts = [f"{name}={rest.pop(key)}" for name in DETAILED_FACTS if (key := INSTANCE_FACT + name) in rest]
        return self.model_copy(update={"labels": rest, "facts": ",".join(facts) or None, "zone_ids": None})

    def price_of(self, capacity_type: CapacityType) -> float | None:
        """Return what a node adds to the bill each hour, or None if that is unknown."""
        price = {"reserved": "0", "on-demand": self.price, "spot": self.spot_price}[capacity_type]
        return None if price is None else float(price)

    def without_gpu_resource(self) -> "InstanceTypeSpec":
        """Return a copy for nodes on which no device plugin advertises `nvidia.com/gpu`."""
        capacity = {name: amount for name, amount in self.capacity.items() if name != NVIDIA_GPU}
        return self.model_copy(update={"capacity": capacity})

    def over(self, base: "InstanceTypeSpec") -> "InstanceTypeSpec":
        """Return a copy of this spec in which whatever it leaves out comes from the base."""
        merged = {"capacity": base.capacity | self.capacity, "labels": base.all_labels | self.all_labels, "facts": None}
        prices = {"price": self.price or base.price, "spot_price": self.spot_price or base.spot_price}
        zones = base.fallback_zones if self.fallback_zones is None else self.fallback_zones
        places = {"fallback_zones": zones, "zone_ids": self.zone_ids or base.zone_ids}
        return self.model_copy(update=merged | prices | places)


def fallback_zones(offered: list[str]) -> list[str]:
    """Return a type's `fallbackZones`, from the zones that offer it in the order in which its driver tries them.

    A group without a zone gets the first zone that its cluster can use, so the others are tried from the other end.
    """
    return offered[:0:-1]


def price_text(price: float | None) -> str | None:
    """Return a price as the API spells it: a decimal string without trailing zeros."""
    return None if price is None else f"{price:.6f}".rstrip("0").removesuffix(".")


class InstanceType(Resource):
    """Defines or corrects the instance type that it is named after."""

    names = Names(
        "instancetypes", "earmark.dev", columns=(Column("Price", ".spec.price"), Column("Spot", ".spec.spotPrice"))
    )

    spec: InstanceTypeSpec


class NodeOverlaySpec(Model):
    """Which instance types to change, and how."""

    rules = (
        Rule("!has(self.price) || !has(self.priceAdjustment)", "not allowed beside price", "priceAdjustment"),
        key_syntax("capacity"),
        Rule(
            "!has(self.capacity) || self.capacity.all(k, !(k in ['cpu', 'memory', 'pods', 'ephemeral-storage']))",
            "an overlay sets extended resources only; use an InstanceType for cpu, memory, pods and ephemeral-storage",
            "capacity",
        ),
    )

    requirements: list[Requirement] = Field([], max_length=100, description="ANDed. Empty matches every type.")
    capacity: dict[str, Quantity] = Field({}, max_length=64)
    price: Price | None = None
    price_adjustment: Annotated[str, StringConstraints(pattern=_ADJUSTMENT)] | None = Field(
        None, description="Signed: +0.5, -0.5, +10% or -15%."
    )
    weight: int | None = Field(None, ge=1, le=10_000, description="The highest weight wins.")


class NodeOverlayStatus(Status):
    """How many instance types the overlay matches."""

    matched_types: int | None = None


class NodeOverlay(Resource):
    """Patches every instance type that its requirements match."""

    names = Names(
        "nodeoverlays",
        "earmark.dev",
        columns=(Column("Weight", ".spec.weight", "integer"), Column("Types", ".status.matchedTypes", "integer")),
    )

    spec: NodeOverlaySpec
    status: NodeOverlayStatus = Field(default_factory=NodeOverlayStatus)
