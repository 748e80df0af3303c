"""Installs the DRA drivers on a cloud's cluster that lacks them, and removes Earmark's from an adopted one."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import orjson

from earmark.api import labels
from earmark.api.base import Condition, Json
from earmark.api.core import annotations_of
from earmark.api.inference_class import InferenceClass
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.reasons import ConditionReason
from earmark.controllers.runtime.clock import SYSTEM_CLOCK, Clock
from earmark.controllers.runtime.conditions import met, unmet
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


class _Failure(NamedTuple):
    retry_at: float
    condition: Condition


class DeviceDrivers:
    """Installs and removes the Helm releases of DRA drivers. A driver that the cluster already has is left alone."""

    def __init__(self, charts: Mapping[str, Chart], clock: Clock = SYSTEM_CLOCK) -> None:
        self._charts = charts
        self._clock = clock
        self._failures: dict[str, _Failure] = {}
        """By the cluster's uid."""

    async def ensure(self, client: Client, cluster: InferenceCluster, classes: list[InferenceClass]) -> Condition:
        """Install the drivers that these classes need, and return the `DriversReady` condition."""
        failure = self._failures.get(cluster.uid)
        if failure and self._clock.monotonic() < failure.retry_at:
            return failure.condition
        needed = device_classes_needed(cluster, classes)
        for release in releases(cluster.spec.cluster.source, self._charts):
            if release.device_class not in needed:
                continue
            try:
                await _install(client, release)
            except EarmarkError as error:
                message = f"the driver for {release.device_class} is not installed: {error}"
                failed = unmet("DriversReady", ConditionReason.DRIVER_INSTALL_FAILED, message)
                self._failures[cluster.uid] = _Failure(self._clock.monotonic() + _RETRY_SECONDS, failed)
                return failed
        self._failures.pop(cluster.uid, None)
        return met("DriversReady", "Installed")

    async def remove(self, client: Client, cluster: InferenceCluster) -> None:
        """Uninstall the drivers that Earmark installed, and delete their namespace."""
        for release in releases(cluster.spec.cluster.source, self._charts):
            device_class = await client.get(apis.DEVICE_CLASSES, ("", release.device_class))
            if device_class and _belongs_to(device_class, release):
                await helm.uninstall(client.config, release)
        await client.delete(apis.NAMESPACES, ("", NAMESPACE))


def _belongs_to(device_class: Json, release: Release) -> bool:
    annotations = annotations_of(device_class)
    return (
        annotations.get("meta.helm.sh/release-namespace") == NAMESPACE
        and annotations.get("meta.helm.sh/release-name") == release.name
    )


async def _install(client: Client, release: Release) -> None:
    """Install or upgrade a release. An annotation on its DeviceClass records the chart and values that it has."""
    key = "", release.device_class
    digest = hashlib.sha256(orjson.dumps([*release.chart, release.values])).hexdigest()[:16]
    if device_class := await client.get(apis.DEVICE_CLASSES, key):
        is_current = annotations_of(device_class).get(labels.DIGEST) == digest
        if is_current or not _belongs_to(device_class, release):
            return
    for document in namespace_and_quota():
        await client.apply(document)
    await helm.install(client.config, release)
    if not await client.patch(apis.DEVICE_CLASSES, key, {"metadata": {"annotations": {labels.DIGEST: digest}}}):
        raise helm.HelmError(f"chart {release.chart.name} made no DeviceClass of that name")
