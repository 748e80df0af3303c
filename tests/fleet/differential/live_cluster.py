"""A cluster of the local fleet, in which Earmark's controller and kube-scheduler each act by themselves."""

import contextlib
import json
from typing import NamedTuple

from earmark.api import labels
from earmark.api.core import is_deleting, labels_of
from earmark.kube import apis, kubeconfig
from earmark.kube.client import Client
from tests import builders as b
from tests.driving import until
from tests.fleet.differential.cluster import Cluster, name_of
from tests.fleet.differential.machines import CATALOGUE, CLOUD

_WITHOUT_POOLS = b.cluster("east")


@contextlib.asynccontextmanager
async def running(fleet):
    (fleet.home / "machines.json").write_text(json.dumps(CLOUD))
    fleet.run("up", "--cloud", fleet.home / "machines.json")
    fleet.apply(CATALOGUE, _WITHOUT_POOLS)
    fleet.until("ic/east")
    fleet.until("capacityreservation/bought")
    async with Client(kubeconfig.load(fleet.home / "fleet/clusters/east/kubeconfig")) as client:
        yield LiveCluster(client, fleet)


class Seen(NamedTuple):
    """A scenario's pods and Nodes at one moment."""

    bound: list
    pending: list
    """Each pod with Earmark's reason for giving it no node, or None."""
    preempted: set
    empty_nodes: set
    pending_daemons: set
    """Those that are going to preempt a pod. The scheduler preempts none for a device."""


class LiveCluster(Cluster):
    def __init__(self, client, fleet):
        super().__init__(client)
        self._fleet, self._pods = fleet, {}
        self.launched = {}
        """The instance type of each Node that the scenario has had."""

    async def start(self, scenario):
        """Replace the last scenario. The pools come last, so that the controller's first plan is for all the pods."""
        await self.clear()
        self._fleet.apply(_WITHOUT_POOLS)
        self._pods, self.launched = {name_of(pod): pod for pod in scenario.pods}, {}
        await self.prepare(scenario)
        await self.create([*scenario.cloud_daemons, *scenario.daemons])
        uids = {pod["metadata"]["uid"] for pod in await self.create(scenario.pods)}
        await until(self._events, lambda messages: uids <= messages.keys())
        self._fleet.apply(scenario.cluster)

    async def _events(self):
        """Return the message of Earmark's event for each pod, by the pod's uid."""
        events = await self.items(apis.EVENTS, "source=earmark")
        return {event["involvedObject"]["uid"]: event["message"] for event in events}

    async def look(self):
        """Read the cluster, and make again the pods that daemons have preempted, as their controllers would."""
        reasons = {uid: message for uid, message in (await self._events()).items() if "has no node pool" not in message}
        everyone = await self.items(apis.PODS)
        pods = [pod for pod in everyone if name_of(pod) in self._pods]
        daemons = [pod for pod in everyone if name_of(pod) not in self._pods and "resourceClaims" not in pod["spec"]]
        nodes = await self.nodes()
        self.launched |= {name: labels_of(node)[labels.INSTANCE_TYPE] for name, node in nodes.items()}
        gone = self._pods.keys() - set(map(name_of, pods))
        await self.create(self._pods[name] for name in gone)
        bound = [pod for pod in pods if "nodeName" in pod["spec"]]
        return Seen(
            bound=bound,
            pending=[(pod, reasons.get(pod["metadata"]["uid"])) for pod in pods if "nodeName" not in pod["spec"]],
            preempted=gone | set(map(name_of, filter(is_deleting, pods))),
            empty_nodes=nodes.keys() - {pod["spec"]["nodeName"] for pod in bound},
            pending_daemons={name_of(pod) for pod in daemons if "nodeName" not in pod["spec"]},
        )
