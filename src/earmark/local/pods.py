"""The node agent's second job: run the pods that the scheduler binds, and stand in for load balancers."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from earmark import processes
from earmark.api.base import Json
from earmark.api.core import is_deleting, is_finished, is_ready, labels_of
from earmark.kube import apis
from earmark.kube.apis import Key, key_of
from earmark.kube.client import Client
from earmark.kube.informer import Informer, all_synced
from earmark.kube.queue import WorkQueue
from earmark.local.kubernetes import Site
from earmark.local.nodes import Nodes
from earmark.local.pod_runner import PodRunner
from earmark.processes import LOOPBACK


class Pods:
    def __init__(self, client: Client, site: Site, nodes: Nodes) -> None:
        self._client, self._site, self._nodes = client, site, nodes
        self._pods, self._services = Informer(client, apis.PODS), Informer(client, apis.SERVICES)
        self._pod_queue: WorkQueue[Key] = WorkQueue("pods")
        self._service_queue: WorkQueue[Key] = WorkQueue("load balancers")
        self._pods.on_object(lambda each: self._pod_queue.add(key_of(each)))
        self._services.on_object(lambda each: self._service_queue.add(key_of(each)))
        self._running: dict[Key, tuple[str, PodRunner, asyncio.Task[None]]] = {}
        self._balancer_ports: dict[Key, int] = {}
        nodes.on_removed = self._check_running

    def _check_running(self) -> None:
        for key in self._running:
            self._pod_queue.add(key)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            async with processes.background(self._pods.run(), self._services.run()):
                await all_synced([self._pods, self._services])
                for pod in list(filter(is_ready, self._pods.objects.values())):  # Its process went with the last agent.
                    starting = {"waiting": {"reason": "ContainerCreating"}}
                    await PodRunner(self._client, self._site, pod, 0).report(starting, ready=False)
                async with processes.background(
                    self._pod_queue.run(self._reconcile), self._service_queue.run(self._balance)
                ):
                    yield
        finally:
            await processes.cancel(*(task for _, _, task in self._running.values()))

    async def _reconcile(self, key: Key) -> None:
        pod = self._pods.objects.get(key)
        on_a_machine = pod is not None and pod["spec"].get("nodeName") in self._nodes.machines
        wanted = (
            pod["metadata"]["uid"] if pod and on_a_machine and not is_deleting(pod) and not is_finished(pod) else None
        )
        if key in self._running and self._running[key][0] != wanted:
            _, runner, task = self._running[key]
            if not task.cancelling():
                runner.grace = pod["metadata"].get("deletionGracePeriodSeconds", 0) if pod else 0
                task.add_done_callback(lambda _: self._pod_queue.add(key))
                task.cancel()
            if not task.done():
                return
            del self._running[key]
        if pod and wanted and key not in self._running:
            runner = PodRunner(self._client, self._site, pod, self._port_for(pod))
            self._running[key] = wanted, runner, asyncio.create_task(runner.run())
        elif pod and pod["spec"].get("nodeName") and (is_deleting(pod) or not on_a_machine):
            await self._client.delete(apis.PODS, key, pod["metadata"]["uid"], gracePeriodSeconds=0)

    def _port_for(self, pod: Json) -> int:
        """A pod behind a load balancer listens on the balancer's own port, so no Python is on the request path."""
        for key, service in self._services.objects.items():
            selector = service["spec"].get("selector")
            if (
                _is_balancer(service)
                and key[0] == key_of(pod)[0]
                and selector
                and selector.items() <= labels_of(pod).items()
            ):
                return self._balancer_port(key)
        return processes.free_port()

    def _balancer_port(self, key: Key) -> int:
        if key not in self._balancer_ports:
            self._balancer_ports[key] = self._site.port("_".join(key))
        return self._balancer_ports[key]

    async def _balance(self, key: Key) -> None:
        if (service := self._services.objects.get(key)) and _is_balancer(service):
            ingress = [
                {"ip": LOOPBACK, "ipMode": "VIP", "ports": [{"port": self._balancer_port(key), "protocol": "TCP"}]}
            ]
            if service["status"].get("loadBalancer", {}).get("ingress") != ingress:
                await self._client.patch(
                    apis.SERVICES, key, {"status": {"loadBalancer": {"ingress": ingress}}}, "status"
                )


def _is_balancer(service: Json) -> bool:
    return bool(service["spec"].get("type") == "LoadBalancer")
