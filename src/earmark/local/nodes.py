"""The node agent's first job: a Node for each simulated machine, with its devices published and its lease kept."""

from collections.abc import Callable
from datetime import UTC, datetime

import orjson

from earmark import processes
from earmark.api import labels
from earmark.api.base import Json
from earmark.api.core import is_ready, labels_of
from earmark.api.inference_class import CPU_DRIVER, Device
from earmark.clouds.simulated import MachineTemplate
from earmark.kube import apis
from earmark.kube.client import Client
from earmark.kube.informer import Informer
from earmark.kube.queue import WorkQueue
from earmark.processes import LOOPBACK

SYSTEM_NODE = "system"

_SIMULATED = "earmark.dev/simulated"
_LEASE_SECONDS = 10
# A size that nobody has stated does not constrain.
_CAPACITY = {"cpu": "4096", "memory": "64Ti", "ephemeral-storage": "1Pi", "pods": "10000"}
# The system node is tainted, or it would hold every pod and none would ever wait for a node.
_SYSTEM = {SYSTEM_NODE: MachineTemplate(taints=[{"key": labels.SYSTEM_TAINT, "value": "true", "effect": "NoSchedule"}])}


def is_simulated(node: Json) -> bool:
    return _SIMULATED in labels_of(node)


class Nodes:
    """Keeps one cluster's Node objects in step with its simulated machines, as their kubelets would."""

    def __init__(self) -> None:
        self.machines = dict(_SYSTEM)
        self.on_removed: Callable[[], object] = lambda: None
        """Called when a machine has gone."""
        self._queue: WorkQueue[str] = WorkQueue("nodes")
        self._registered: dict[str, tuple[str, MachineTemplate]] = {}
        """By name, the uid of the Node that was registered and the machine that it described."""

    def set_machines(self, machines: dict[str, MachineTemplate]) -> None:
        """Replace the set of machines, and queue the Node of each one that came, changed or went."""
        before = self.machines
        self.machines = _SYSTEM | machines
        for name in before.keys() | self.machines.keys():
            if before.get(name) != self.machines.get(name):
                self._queue.add(name)
        if before.keys() - self.machines.keys():
            self.on_removed()

    async def run(self, client: Client) -> None:
        """Reconcile the Nodes until cancelled."""
        nodes = Informer(client, apis.NODES, labelSelector=_SIMULATED)
        nodes.on_object(lambda node: self._queue.add(node["metadata"]["name"]))
        self._queue.add(SYSTEM_NODE)
        async with processes.background(nodes.run()):
            await nodes.synced.wait()
            await self._queue.run(lambda name: self._reconcile(client, nodes, name))

    async def _reconcile(self, client: Client, nodes: Informer, name: str) -> float | None:
        node = nodes.objects.get(("", name))
        machine = self.machines.get(name)
        if machine is None:
            self._registered.pop(name, None)
            await client.delete(apis.NODES, ("", name))
            return None
        is_registered = node is not None and self._registered.get(name) == (node["metadata"]["uid"], machine)
        if node is None or not (is_registered and (is_ready(node) or machine.is_broken)):
            node = await self._register(client, name, machine, node)
            nodes.remember(node)
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
        lease = {"holderIdentity": name, "leaseDurationSeconds": 40, "renewTime": now}
        await client.apply(_owned_by(node, apis.LEASES.new(("kube-node-lease", name), spec=lease)))
        return _LEASE_SECONDS

    async def _register(self, client: Client, name: str, machine: MachineTemplate, stored: Json | None) -> Json:
        """Create or update the machine's Node, publish its devices, and then mark it ready."""
        present = stored["spec"].get("taints") or [] if stored else machine.startup_taints
        keys = {taint["key"] for taint in machine.startup_taints} - {taint["key"] for taint in machine.taints}
        still_starting = [taint for taint in present if taint["key"] in keys]
        desired = apis.NODES.new(("", name), spec={"taints": [*machine.taints, *still_starting]})
        platform = {labels.HOSTNAME: name, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"}
        desired["metadata"]["labels"] = platform | machine.labels | {_SIMULATED: "true"}
        node = await client.apply(desired)
        for index, device in enumerate(machine.devices):
            if device.claim == "DRA" and device.device_class_name:
                await client.apply(device_class(device.device_class_name, device.driver))
                await client.apply(_owned_by(node, device_slice(name, index, device)))
        node = await client.patch(apis.NODES, ("", name), {"status": _ready_status(node, machine)}, "status") or node
        self._registered[name] = node["metadata"]["uid"], machine
        return node


def _ready_status(node: Json, machine: MachineTemplate) -> Json:
    """Return the merge patch of the node's status that makes it ready, with the machine's capacity."""
    now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    ready = {
        "type": "Ready",
        "status": "False" if machine.is_broken else "True",
        "reason": "Simulated",
        "lastHeartbeatTime": now,
        "lastTransitionTime": now,
    }
    # A null removes a resource that the machine no longer has.
    cleared = dict.fromkeys(node.get("status", {}).get("capacity", ()))
    capacity = cleared | _CAPACITY | machine.capacity
    return {
        "capacity": capacity,
        "allocatable": capacity | (machine.allocatable or {}),
        "conditions": [ready],
        "addresses": [{"type": "InternalIP", "address": LOOPBACK}],
        "nodeInfo": {
            "kubeletVersion": f"v{machine.kubernetes_version}.0-simulated"
            if machine.kubernetes_version
            else "simulated"
        },
    }


def device_class(name: str, driver: str) -> Json:
    """Return the DeviceClass of all of a driver's devices."""
    selectors = [{"cel": {"expression": f"device.driver == {orjson.dumps(driver).decode()}"}}]
    return apis.DEVICE_CLASSES.new(("", name), spec={"selectors": selectors})


def _owned_by(node: Json, document: Json) -> Json:
    owner = {"apiVersion": "v1", "kind": "Node", "name": node["metadata"]["name"], "uid": node["metadata"]["uid"]}
    return document | {"metadata": document["metadata"] | {"ownerReferences": [owner]}}


def device_slice(node: str, index: int, device: Device) -> Json:
    """Return the ResourceSlice that a DRA driver would publish for one entry of a machine's devices."""
    properties: Json = device.model_dump(mode="json", exclude_none=True, include={"attributes", "capacity"})
    if device.driver == CPU_DRIVER:
        cores = {f"{CPU_DRIVER}/{name.rpartition('/')[2]}": amount for name, amount in properties["capacity"].items()}
        properties |= {"allowMultipleAllocations": True, "capacity": cores}
    spec = {
        "driver": device.driver,
        "nodeName": node,
        "pool": {"name": f"{node}-{index}", "generation": 1, "resourceSliceCount": 1},
        "devices": [{"name": f"device-{number}"} | properties for number in range(device.count)],
    }
    return apis.RESOURCE_SLICES.new(("", f"{node}-{index}"), spec=spec)
