"""Puts the DRA drivers on a cloud's cluster, unless it has its own, and takes ours off an adopted one."""

import hashlib
from collections.abc import Mapping

import orjson

from earmark.api import labels
from earmark.api.base import Condition, Json, condition
from earmark.api.core import annotations_of
from earmark.api.inference_class import InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.controllers.runtime.clock import SYSTEM_CLOCK, Clock
from earmark.errors import EarmarkError
from earmark.kube import apis, helm
from earmark.kube.client import Client
from earmark.workloads.device_drivers import (
    NAMESPACE,
    Chart,
    Release,
    device_classes_needed,
    namespace_and_quota,
    releases,
)

_RETRY_SECONDS = 30


def _is_ours(device_class: Json, release: Release) -> bool:
    notes = annotations_of(device_class)
    return [notes.get(f"meta.helm.sh/release-{each}") for each in ("namespace", "name")] == [NAMESPACE, release.name]


class DeviceDrivers:
    def __init__(self, charts: Mapping[str, Chart], clock: Clock = SYSTEM_CLOCK) -> None:
        self.clock = clock
        self._charts = charts
        self._failed: dict[str, tuple[float, Condition]] = {}

    async def ensure(self, client: Client, cluster: InferenceCluster, classes: list[InferenceClass]) -> Condition:
        if (failed := self._failed.get(cluster.uid)) and self.clock.monotonic() < failed[0]:
            return failed[1]
        needed = device_classes_needed(cluster, classes)
        for release in releases(cluster.spec.cluster.source, self._charts):
            try:
                if release.device_class in needed:
                    await _install(client, release)
            except EarmarkError as error:
                message = f"the driver for {release.device_class} is not installed: {error}"
                failure = condition("DriversReady", False, "DriverInstallFailed", message)
                self._failed[cluster.uid] = self.clock.monotonic() + _RETRY_SECONDS, failure
                return failure
        return condition("DriversReady", True, "Installed")

    async def remove(self, client: Client, cluster: InferenceCluster) -> None:
        for release in releases(cluster.spec.cluster.source, self._charts):
            if (found := await client.get(apis.DEVICE_CLASSES, ("", release.device_class))) and _is_ours(
                found, release
            ):
                await helm.uninstall(client.config, release)
        await client.delete(apis.NAMESPACES, ("", NAMESPACE))


async def _install(client: Client, release: Release) -> None:
    key, digest = (
        ("", release.device_class),
        hashlib.sha256(orjson.dumps([*release.chart, release.values])).hexdigest()[:16],
    )
    found = await client.get(apis.DEVICE_CLASSES, key)
    if found and (not _is_ours(found, release) or annotations_of(found).get(labels.DIGEST) == digest):
        return
    for document in namespace_and_quota():
        await client.apply(document)
    await helm.install(client.config, release)
    if not await client.patch(apis.DEVICE_CLASSES, key, {"metadata": {"annotations": {labels.DIGEST: digest}}}):
        raise helm.HelmError(f"chart {release.chart.name} made no DeviceClass of that name")
