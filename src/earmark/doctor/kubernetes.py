"""Judges what a cluster's API server holds: Earmark's rights there, and its DRA drivers and device plugins."""

import re
from collections.abc import Collection, Iterator

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.core import labels_of
from earmark.api.inference_class import NVIDIA, InferenceClass
from earmark.api.kinds import InvalidError
from earmark.doctor.findings import Verdict, failed, listed, passed, unknown, warning
from earmark.planner.demand.cluster_pods import daemon_of
from earmark.planner.refusals import plural
from earmark.planner.supply.filters import NodeFilter, NodeTraits
from earmark.planner.supply.offerings import Pool

EVERYTHING = "*", "*", "*"
RIGHTS = (
    ("watch", "", "pods"),
    ("watch", "resource.k8s.io", "resourceslices"),
    ("patch", "", "nodes"),
    ("create", "", "namespaces"),
    ("create", "", "secrets"),
    ("create", "", "services"),
    ("create", "apps", "deployments"),
    ("create", "resource.k8s.io", "resourceclaimtemplates"),
)
"""The verb, group and resource of some requests that no cluster can be used without."""

_PLUGIN_IMAGE = re.compile(r"k8s-device-plugin|nvidia-(gpu-)?device-plugin")
_OPERATOR_LABELS = {
    "nvidia.com/gpu.deploy.device-plugin": "true",
    "feature.node.kubernetes.io/pci-10de.present": "true",
}
"""NVIDIA's GPU Operator and Node Feature Discovery put these on a GPU node once it has joined."""


def judge_rights(allowed: Collection[tuple[str, str, str]], cure: str) -> Verdict:
    """Judge which of `EVERYTHING` and `RIGHTS` the API server allows."""
    if EVERYTHING in allowed:
        return passed("the credentials are those of an administrator of the cluster")
    if denied := [f"{verb} {resource}" for verb, group, resource in RIGHTS if (verb, group, resource) not in allowed]:
        return failed(f"the credentials may not {', '.join(denied)}", cure)
    return warning("the credentials are not an administrator's, so drivers and policies may be refused", cure)


def judge_dra_api(*, is_served: bool) -> Verdict:
    if is_served:
        return passed("it serves resource.k8s.io/v1")
    cure = "Run Kubernetes 1.34 or later, and leave the feature gate DynamicResourceAllocation on."
    return failed("it does not serve resource.k8s.io/v1", cure)


def _nodes_of(driver: str, slices: list[Json]) -> set[str]:
    specs = (resource_slice["spec"] for resource_slice in slices)
    return {spec.get("nodeName", "") for spec in specs if spec["driver"] == driver and spec.get("devices")}


def judge_drivers(
    classes: list[InferenceClass], installs: Collection[str], device_classes: list[Json], slices: list[Json]
) -> Iterator[Verdict]:
    """Judge whether the cluster has what the pools' classes claim. Earmark `installs` some DeviceClasses' drivers."""
    present = {device_class["metadata"]["name"] for device_class in device_classes}
    devices = (device for of_class in classes for device in of_class.spec.devices if device.claim == "DRA")
    drivers = {name: name for name in installs} | {device.device_class_name or "": device.driver for device in devices}
    for name, driver in sorted(drivers.items()):
        if name not in present and name in installs:
            yield passed(f"Earmark will install the driver for DeviceClass {name}")
        elif name not in present:
            yield failed(f"there is no DeviceClass {name}", f"Install the DRA driver {driver}, which creates it.")
        elif nodes := _nodes_of(driver, slices):
            yield passed(f"DeviceClass {name} exists, and {driver} publishes devices on {plural(len(nodes), 'node')}")
        else:
            cure = "Check that the driver's DaemonSet selects the pools' nodes and tolerates their taints."
            yield warning(f"DeviceClass {name} exists, but {driver} publishes no device yet", cure)


def judge_any_driver(device_classes: list[Json], slices: list[Json]) -> Verdict:
    """Judge the cluster's drivers where no pool says which are needed."""
    if not device_classes:
        cure = "Install the DRA driver of your GPUs. Earmark does so itself on an EKS or GKE cluster that it adopts."
        return warning("it has no DeviceClass", cure)
    names = listed(device_class["metadata"]["name"] for device_class in device_classes)
    if drivers := {resource_slice["spec"]["driver"] for resource_slice in slices}:
        return passed(f"it has DeviceClass {names}, and devices are published by {listed(drivers)}")
    return warning(
        f"it has DeviceClass {names}, but no driver publishes a device", "If it has GPU nodes, check the driver's pods."
    )


def _is_device_plugin(daemon_set: Json) -> bool:
    """Return whether it runs NVIDIA's device plugin. GKE's own also installs the GPU driver, so it has to stay."""
    containers = daemon_set["spec"]["template"]["spec"]["containers"]
    runs_image = any(_PLUGIN_IMAGE.search(container.get("image", "")) for container in containers)
    is_helper = re.search("feature-discovery|mps-control", daemon_set["metadata"]["name"])  # These share its image.
    return runs_image and not is_helper and "addonmanager.kubernetes.io/mode" not in labels_of(daemon_set)


def _pools_reached(daemon_set: Json, pools: list[Pool]) -> set[str]:
    """Return the pools on whose nodes with DRA GPUs the DaemonSet would run."""
    offerings = [offering for pool in pools for offering in pool.offerings]
    claimed = [offering for offering in offerings if any(device.driver == NVIDIA for device in offering.devices)]
    by_bit = {1 << position: offering for position, offering in enumerate(claimed)}
    traits = {bit: NodeTraits(_OPERATOR_LABELS | offering.labels, offering.taints) for bit, offering in by_bit.items()}
    allowed = NodeFilter(by_bit, {}, traits).allowed(daemon_of(daemon_set).constraints)
    return {offering.pool.spec.name for bit, offering in by_bit.items() if allowed & bit}


def judge_device_plugins(
    pools: list[Pool], daemon_sets: list[Json], nodes: list[Json], slices: list[Json]
) -> list[Verdict]:
    """Judge whether a GPU is, or would be, offered both by a device plugin and by DRA."""
    verdicts, twice = [], "so two pods could get the same GPU"
    for daemon_set in filter(_is_device_plugin, daemon_sets):
        title = f"device plugin {daemon_set['metadata']['namespace']}/{daemon_set['metadata']['name']}"
        cure = f"Give it a node affinity of {labels.NODE_GROUP} DoesNotExist, or else {labels.DEVICE_PLUGIN} Exists."
        try:
            if reached := _pools_reached(daemon_set, pools):
                verdicts.append(warning(f"{title} would run on the nodes of pool {listed(reached)}, {twice}", cure))
        except InvalidError:
            verdicts.append(unknown(f"it is not known on which nodes {title} would run", cure))
    advertising = {
        node["metadata"]["name"]
        for node in nodes
        if node.get("status", {}).get("allocatable", {}).get(labels.NVIDIA_GPU, "0") != "0"
    }
    if both := advertising & _nodes_of(NVIDIA, slices):
        message = f"both a device plugin and DRA offer the GPUs of node {listed(both)}, {twice}"
        verdicts.append(warning(message, "Keep the device plugin off the nodes where the DRA driver runs."))
    return verdicts or [passed("no device plugin clashes with DRA")]
