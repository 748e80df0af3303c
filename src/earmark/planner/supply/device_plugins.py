"""Which of a type's devices a node advertises as extended resources. That takes a device plugin on the node."""

import re
from collections.abc import Iterable

from earmark.api import labels
from earmark.api.base import Quantity
from earmark.api.inference_class import CPU_DRIVER
from earmark.api.inference_cluster import InferenceCluster
from earmark.planner.demand.constraints import Constraints
from earmark.planner.demand.daemons import with_recorded
from earmark.planner.supply.filters import NodeFilter
from earmark.planner.supply.machines import gpu_resource
from earmark.planner.supply.offerings import Offering, Pool

_NEURON = re.compile("neuron.*device-plugin")
PLUGINS = {
    labels.NVIDIA_GPU: re.compile("nvidia.*device-plugin|nvdp|^(?!.*amd).*gpu-operator"),
    labels.AMD_GPU: re.compile("amd.*(device-plugin|gpu-operator)"),
    labels.NEURON: _NEURON,
    labels.NEURON_CORE: _NEURON,
    labels.GAUDI: re.compile("(habana|gaudi).*device-plugin"),
    labels.EFA: re.compile("efa.*device-plugin"),
}
"""By resource: matches the NAMESPACE/NAME of its plugin, or of a DaemonSet of an operator that starts the plugin."""

_SET_BY_OPERATORS = ("nvidia.com/gpu.deploy.", "feature.node.kubernetes.io/")
_NO_PLUGIN_ON_GKE = "gke-no-default-nvidia-gpu-device-plugin"


def has_no_plugin(cluster: InferenceCluster, resource: str) -> bool:
    """Return whether a cluster's DaemonSets are known, and none is the resource's plugin by its name."""
    return _needs_daemon_sets(cluster) and not any(map(PLUGINS[resource].search, cluster.status.daemon_sets))


def _needs_daemon_sets(cluster: InferenceCluster) -> bool:
    """GKE brings its own plugin, and a simulated machine needs none."""
    return cluster.spec.cluster.source == "EKS" and bool(cluster.status.daemon_sets) and not cluster.status.simulated


def offer_devices(pools: Iterable[Pool], without_plugin: frozenset[tuple[str, str]]) -> None:
    """Correct each offering's capacity. `without_plugin` has the clusters and resources that nothing would advertise.

    What an InstanceType states is the platform team's promise, and is left alone.
    """
    for pool in pools:
        by_type: dict[str | None, dict[str, Quantity]] = {}
        for offering in pool.offerings if pool.cluster.spec.cluster.cloud else ():
            if offering.of_class or not PLUGINS.keys().isdisjoint(offering.capacity):
                if offering.instance_type not in by_type:
                    by_type[offering.instance_type] = _capacity(offering, without_plugin)
                offering.capacity = by_type[offering.instance_type]


def _capacity(offering: Offering, without_plugin: frozenset[tuple[str, str]]) -> dict[str, Quantity]:
    missing = {resource for resource in PLUGINS if (offering.cluster, resource) in without_plugin}
    claimed = [device for device in offering.devices if device.claim == "DRA" and device.driver != CPU_DRIVER]
    if offering.pool.fabric != "EFA" or any("efa" in (device.device_class_name or "") for device in claimed):
        missing.add(labels.EFA)  # Only a pool with that fabric attaches the adapters.
    if claimed:  # The class says what there is, and only its GPUs can be counted under both names.
        missing |= PLUGINS.keys() - {labels.EFA}
    capacity = {name: amount for name, amount in offering.capacity.items() if name not in missing}
    for resource in sorted({gpu_resource(device.driver) for device in claimed if device.is_gpu} & PLUGINS.keys()):
        if _runs_plugin(offering, resource):
            capacity[resource] = sum(device.count for device in claimed if gpu_resource(device.driver) == resource)
    return capacity | offering.listed.stated.capacity


def _runs_plugin(offering: Offering, resource: str) -> bool:
    """Return whether a plugin would run on a class's nodes. Many clusters keep it off them, in favour of DRA."""
    cluster = offering.pool.cluster
    if not _needs_daemon_sets(cluster):
        return offering.labels.get(_NO_PLUGIN_ON_GKE) != "true"
    records = {name: record for name, record in cluster.status.daemon_sets.items() if PLUGINS[resource].search(name)}
    status = cluster.status.model_copy(update={"daemon_sets": records})
    plugins = with_recorded((), [cluster.model_copy(update={"status": status})])
    nodes = NodeFilter({1: offering}, reservations={})
    return any(nodes.possibly_allowed(_before_operators(needs.constraints)) for _, needs in plugins)


def _before_operators(constraints: Constraints) -> Constraints:
    """Leave out the requirements on labels that an operator adds once it has found a node's GPUs."""
    terms = (tuple(need for need in term if not need[0].startswith(_SET_BY_OPERATORS)) for term in constraints.terms)
    return constraints._replace(terms=tuple(terms))
