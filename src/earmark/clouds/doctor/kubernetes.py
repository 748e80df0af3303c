"""The checks that need only a cluster's API server, and no cloud."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from datetime import datetime

from earmark.api.base import Json
from earmark.api.inference_cluster import InferenceCluster
from earmark.clouds.doctor.probes import Probe, once, run_probes, skipped
from earmark.doctor import kubernetes
from earmark.doctor.findings import (
    COMPETES,
    KEEP_APART,
    Check,
    Finding,
    Outcome,
    Verdict,
    failed,
    listed,
    passed,
    unknown,
    warning,
)
from earmark.doctor.pools import left_out
from earmark.doctor.versions import judge_running
from earmark.kube import apis
from earmark.kube.autoscalers import Autoscalers, find_autoscalers
from earmark.kube.client import Client
from earmark.kube.errors import ApiError, KubeconfigError, UnreachableError
from earmark.kube.kubeconfig import Kubeconfig
from earmark.planner.supply.offerings import Pool
from earmark.workloads.device_drivers import device_classes_needed

CHECKS = (Check.KUBERNETES_VERSION, Check.CLUSTER_ACCESS, Check.DRA, Check.AUTOSCALERS)

_ACCESS_REVIEWS = apis.Api("authorization.k8s.io/v1", "SelfSubjectAccessReview", "selfsubjectaccessreviews")
_BIND = "Bind the kubeconfig's user to the role cluster-admin, as docs/install.md shows."


async def _no_pools() -> list[Pool]:
    return []


@dataclass
class ClusterChecks:
    """Examines one API server, for an InferenceCluster's pools if there is one."""

    client: Client
    now: datetime
    cluster: InferenceCluster | None
    pools: Callable[[], Awaitable[list[Pool]]]
    access_cure: str

    @once
    async def _listed(self, api: apis.Api) -> list[Json]:
        return (await self.client.list(api))[0]

    async def _is_allowed(self, verb: str, group: str, resource: str) -> bool:
        """Ask as `kubectl auth can-i` does. The request is a POST, and the server stores nothing of it."""
        spec = {"resourceAttributes": {"verb": verb, "group": group, "resource": resource}}
        review = _ACCESS_REVIEWS.new(("", ""), spec=spec)
        return bool((await self.client.request("POST", _ACCESS_REVIEWS.path(), review))["status"]["allowed"])

    async def reach(self) -> Verdict:
        """Sign in, and pass if the server knows who we are."""
        try:
            await self.client.request("GET", "/api")
        except KubeconfigError as error:
            return failed(str(error), "Check that kubectl works with the same credentials.")
        except UnreachableError as error:
            cure = "Run the doctor where the controller will run, or let this address reach the cluster's endpoint."
            return unknown(str(error), cure)
        except ApiError as error:
            if error.code not in (401, 403):
                raise
            return failed(f"{self.client.config.server} does not accept the credentials: {error}", self.access_cure)
        return passed(f"{self.client.config.server} accepts the credentials")

    async def _rights(self) -> Verdict:
        rights = (kubernetes.EVERYTHING, *kubernetes.RIGHTS)
        answers = await asyncio.gather(*(self._is_allowed(*right) for right in rights))
        allowed = [right for right, is_allowed in zip(rights, answers, strict=True) if is_allowed]
        return kubernetes.judge_rights(allowed, self.access_cure)

    async def _version(self) -> Verdict:
        return judge_running((await self.client.request("GET", "/version"))["gitVersion"])

    @once
    async def _serves_dra(self) -> bool:
        return await self.client.serves(apis.DEVICE_CLASSES)

    async def _dra_api(self) -> Verdict:
        return kubernetes.judge_dra_api(is_served=await self._serves_dra())

    async def _drivers(self) -> Iterable[Verdict]:
        if not await self._serves_dra():
            return []
        device_classes, slices = await self._listed(apis.DEVICE_CLASSES), await self._listed(apis.RESOURCE_SLICES)
        if self.cluster is None:
            return [kubernetes.judge_any_driver(device_classes, slices)]
        pools = await self.pools()
        by_name = {found.name: found for pool in pools for offering in pool.offerings if (found := offering.of_class)}
        classes = list(by_name.values())
        installs = device_classes_needed(self.cluster, classes) if self.cluster.spec.cluster.cloud else set()
        return [*kubernetes.judge_drivers(classes, installs, device_classes, slices), *left_out(pools)]

    async def _device_plugins(self) -> Iterable[Verdict]:
        if not await self._serves_dra():
            return []
        pools = await self.pools() if self.cluster and self.cluster.spec.cluster.cloud else []
        found = [await self._listed(api) for api in (apis.DAEMON_SETS, apis.NODES, apis.RESOURCE_SLICES)]
        return kubernetes.judge_device_plugins(pools, *found)

    async def _autoscalers(self) -> Iterable[Verdict]:
        return judge_autoscalers(await find_autoscalers(self.client, self.now), self.cluster)

    def probes(self) -> list[Probe]:
        return [
            Probe(Check.KUBERNETES_VERSION, "the version that it runs", self._version),
            Probe(Check.CLUSTER_ACCESS, "the credentials' rights", self._rights),
            Probe(Check.DRA, "whether DRA is served", self._dra_api),
            Probe(Check.DRA, "the DRA drivers", self._drivers),
            Probe(Check.DRA, "the device plugins", self._device_plugins),
            Probe(Check.AUTOSCALERS, "for Karpenter and Cluster Autoscaler", self._autoscalers),
        ]


def judge_autoscalers(found: Autoscalers, cluster: InferenceCluster | None) -> list[Verdict]:
    """Judge the other autoscalers of a cluster. They cannot compete where Earmark launches no node."""
    if cluster and not cluster.spec.cluster.cloud:
        return [passed("Earmark launches no node here, so no autoscaler competes with it")]
    cure = "Allow listing NodePools, ConfigMaps and Leases, and run the doctor again."
    verdicts = [unknown(f"could not check for {name}: {why}", cure) for name, why in found.unknown.items()]
    if clashes := found.clashes(pool.name for pool in (cluster.pools if cluster else [])):
        message = f"Karpenter has a NodePool {listed(clashes)}, and would count Earmark's nodes against its limits"
        verdicts.append(failed(message, "Give Earmark's pool another name."))
    takes_all_pods = cluster and cluster.spec.pods and cluster.spec.pods.provision == "All"
    verdicts += [
        warning(f"{name} runs here, and {COMPETES}", KEEP_APART)
        if takes_all_pods
        else passed(f"{name} runs here, and keeps the pods that spec.pods or a node selector does not give to Earmark")
        for name in found.found
    ]
    return verdicts or [passed("neither Karpenter nor Cluster Autoscaler runs here")]


async def examine_cluster(
    subject: str,
    config: Kubeconfig,
    now: datetime,
    seconds: float,
    cluster: InferenceCluster | None = None,
    pools: Callable[[], Awaitable[list[Pool]]] = _no_pools,
    access_cure: str = _BIND,
) -> list[Finding]:
    """Run the checks of an API server. `access_cure` says how to make these credentials an administrator's."""
    async with Client(config) as client:
        checks = ClusterChecks(client, now, cluster, pools, access_cure)
        (reached,) = await run_probes(subject, [Probe(Check.CLUSTER_ACCESS, "its API server", checks.reach)], seconds)
        if reached.verdict.outcome is Outcome.PASS:
            return [reached, *await run_probes(subject, checks.probes(), seconds)]
    rest = (check for check in CHECKS if check is not Check.CLUSTER_ACCESS)
    return [reached, *skipped(subject, rest, "its API server was not reached", "Cure the finding under ClusterAccess.")]
