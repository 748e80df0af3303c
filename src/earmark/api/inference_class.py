from typing import Annotated, Literal, get_args

from pydantic import Field, StringConstraints

from earmark.api.base import Column, Keyed, Model, Name, Names, NonEmpty, QuantityText, Resource, ShortName, Spec
from earmark.api.rules import Rule, block_rules, exactly_one

CPU_DRIVER = "dra.cpu"
NVIDIA = "gpu.nvidia.com"

Provider = Literal["GKE", "EKS", "AKS", "Nebius", "Vultr", "Civo", "CoreWeave"]


class Attribute(Model):
    rules = (exactly_one("string", "version", "bool", "int"),)

    string: Annotated[str, StringConstraints(max_length=253)] | None = None
    version: Annotated[str, StringConstraints(max_length=32)] | None = None
    boolean: bool | None = Field(None, alias="bool")
    integer: int | None = Field(None, alias="int", ge=-(2**63), le=2**63 - 1)


class Capacity(Model):
    value: QuantityText


class Device(Model):
    rules = (Rule("self.claim != 'DRA' || has(self.deviceClassName)", "required when claim is DRA", "deviceClassName"),)

    name: ShortName
    driver: Name
    claim: Literal["DRA", "Synthetic"] = Field("DRA", description="A Synthetic device only steers placement.")
    device_class_name: Name | None = None
    count: int = Field(1, ge=1, le=64)
    attributes: dict[str, Attribute] = Field({}, max_length=32)
    capacity: dict[str, Capacity] = Field({}, max_length=32)

    @property
    def is_gpu(self) -> bool:
        return self.claim == "DRA" and self.driver.startswith("gpu.")


class Accelerator(Model):
    type: ShortName
    count: int = Field(ge=1, le=16)


class Machine(Model):
    accelerator: Accelerator | None = None


class MachineWithDisk(Machine):
    disk_size_gb: int = Field(100, ge=10, le=2**31 - 1)


class GkeMachine(MachineWithDisk):
    machine_type: NonEmpty


class EksMachine(MachineWithDisk):
    instance_type: NonEmpty


class AksMachine(MachineWithDisk):
    vm_size: NonEmpty


class NebiusMachine(MachineWithDisk):
    platform: ShortName
    preset: ShortName
    drivers_preset: ShortName = "cuda13.0"


class VultrMachine(Machine):
    plan: ShortName


class CivoMachine(Machine):
    size: ShortName


class CoreWeaveMachine(Machine):
    instance_type: Name | None = None


class Provisioning(Model):
    rules = block_rules("provider", get_args(Provider))

    provider: Provider
    gke: GkeMachine | None = None
    eks: EksMachine | None = None
    aks: AksMachine | None = None
    nebius: NebiusMachine | None = None
    vultr: VultrMachine | None = None
    civo: CivoMachine | None = None
    coreweave: CoreWeaveMachine | None = None


_ACCELERATED = "self.devices.exists(d, d.claim == 'DRA' && d.driver != 'dra.cpu')"


class InferenceClassSpec(Spec):
    rules = tuple(
        Rule(
            f"!has(self.provisioning) || !has(self.provisioning.{cloud})"
            f" || has(self.provisioning.{cloud}.accelerator) == {_ACCELERATED}",
            "must be set exactly when a DRA device has a driver other than dra.cpu",
            f"provisioning.{cloud}.accelerator",
        )
        for cloud in map(str.lower, get_args(Provider))
    )

    description: str | None = None
    devices: Annotated[list[Device], Field(min_length=1, max_length=16), Keyed("name")] = Field(
        description="What one node holds."
    )
    provisioning: Provisioning | None = Field(None, description="Absent when the nodes already exist.")

    @property
    def instance_type(self) -> str | None:
        match self.provisioning:
            case Provisioning(provider="GKE", gke=GkeMachine(machine_type=name)):
                return name
            case Provisioning(provider="EKS", eks=EksMachine(instance_type=name)):
                return name
        return None


class InferenceClass(Resource):
    """A kind of node: its devices, and the machine type that provides them."""

    names = Names("inferenceclasses", short="icl", columns=(Column("Provider", ".spec.provisioning.provider"),))

    spec: InferenceClassSpec
