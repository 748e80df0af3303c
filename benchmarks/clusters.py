"""Workload clusters that cost next to nothing: one HTTP server that speaks enough of Kubernetes for all of them.

A Deployment or StatefulSet gets ready pods at once, on the nodes that it prefers.
Nothing is validated, scheduled or run.
"""

import asyncio
import contextlib
import itertools
import re
import ssl
import uuid
from collections import defaultdict

import orjson
from aiohttp import web

from earmark.api import labels
from earmark.api.route_table import table_in
from earmark.kube.apis import key_of
from earmark.kube.kubeconfig import Kubeconfig
from earmark.local.nodes import device_slice
from earmark.workloads.engine_pod import hints_in

_PATH = re.compile(r"(?:api/v1|apis/[^/]+/[^/]+)(?:/namespaces/([^/]+)(?=/))?/([^/]+)(?:/([^/]+))?")
_RUNNERS = "deployments", "statefulsets"
_THEN = "2027-01-01T00:00:00Z"
_READY = [
    {"type": each, "status": "True", "lastTransitionTime": _THEN}
    for each in ("PodScheduled", "Initialized", "ContainersReady", "Ready")
]


def _merged(old, patch):
    if not (isinstance(old, dict) and isinstance(patch, dict)):
        return patch
    return {
        key: each
        for key, each in (old | {k: _merged(old.get(k), v) for k, v in patch.items()}).items()
        if each is not None
    }


def _pods_of(runner):
    namespace, name = key_of(runner)
    if runner["kind"] == "Deployment":
        return [(namespace, name)]
    first = runner["spec"]["ordinals"]["start"]
    return [(namespace, f"{name}-{first + each}") for each in range(runner["spec"]["replicas"])]


def _json(body, status=200):
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


async def _send_bookmarks(cluster, events):
    """Once a minute, as kube-apiserver does. A client takes a longer silence for a dead connection."""
    while True:
        await asyncio.sleep(60)
        events.put_nowait(b'{"type":"BOOKMARK","object":{"metadata":{"resourceVersion":"%d"}}}\n' % cluster.version)


class Cluster:
    def __init__(self, number):
        self.number, self.versions, self.version = number, itertools.count(1), 0
        self.objects, self.history, self.watchers = defaultdict(dict), defaultdict(list), defaultdict(list)
        self.machines, self.noted = {}, None

    def put(self, plural, key, document, event="MODIFIED"):
        """Kept as bytes, which is also what a list and a watch send."""
        self.version = next(self.versions)
        given = {"uid": str(uuid.uuid4()), "creationTimestamp": _THEN, "generation": 1} | document["metadata"]
        document = document | {"metadata": given | {"resourceVersion": str(self.version)}}
        body = self.objects[plural][key] = orjson.dumps(document)
        line = b'{"type":"%s","object":%s}\n' % (event.encode(), body)
        self.history[plural] = [*self.history[plural][-200:], (self.version, line)]
        for each in self.watchers[plural]:
            each.put_nowait(line)
        if event == "DELETED":
            del self.objects[plural][key]
        return document

    def get(self, plural, key):
        return orjson.loads(self.objects[plural].get(key, b"null"))

    def delete(self, plural, key):
        found = self.get(plural, key)
        for each in _pods_of(found) if found and plural in _RUNNERS else ():
            self.delete("pods", each)
        return found and self.put(plural, key, found, "DELETED")

    def apply(self, plural, key, document):
        if plural == "services" and document["spec"].get("type") == "LoadBalancer":
            document["status"] = {"loadBalancer": {"ingress": [{"hostname": f"{key[1]}-{self.number}.invalid"}]}}
        for index, each in enumerate(_pods_of(document) if plural in _RUNNERS else ()):
            self._start_pod(each, document["spec"]["template"], index)
        return self.put(plural, key, _merged(self.get(plural, key), document))

    def _start_pod(self, key, template, index):
        metadata = template["metadata"] | {"namespace": key[0], "name": key[1]}
        node = "system" if labels.PROXY in metadata["labels"] else hints_in(template)[index]
        metadata["labels"] = metadata["labels"] | {"apps.kubernetes.io/pod-index": key[1].rpartition("-")[2]}
        running = {"ready": True, "restartCount": 0, "state": {"running": {"startedAt": _THEN}}}
        containers = [
            running | {"name": each["name"], "image": each["image"]} for each in template["spec"]["containers"]
        ]
        status = {"phase": "Running", "podIP": "192.0.2.1", "conditions": _READY, "containerStatuses": containers}
        spec = template["spec"] | {"nodeName": node}
        self.put("pods", key, {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec, "status": status})

    def note_routes(self):
        """As the edge's and the gateway's own watchers do."""
        if self.noted == self.version:
            return
        pods = (orjson.loads(each)["metadata"] for each in self.objects["pods"].values())
        serving = (
            e["labels"] for e in pods if labels.SERVING in e["labels"] and labels.DRAINING not in e["annotations"]
        )
        routes = {"earmark-edge": " ".join(sorted({f"{e[labels.NAMESPACE]}/{e[labels.SERVING]}" for e in serving}))}
        for name in ("earmark-edge", "earmark-gateway"):
            key = labels.SYSTEM_NAMESPACE, name
            if (pod := self.get("pods", key)) and (secret := self.get("secrets", key)):
                served = routes.get(name) or " ".join(e.model for e in table_in(secret).models if e.entries)
                notes = {
                    labels.ROUTES_SERVED: served,
                    labels.TABLE_LOADED: secret["metadata"]["annotations"][labels.DIGEST],
                }
                if pod["metadata"].get("annotations") != notes:
                    self.put("pods", key, _merged(pod, {"metadata": {"annotations": notes}}))
        self.noted = self.version

    def set_machines(self, machines):
        for name in self.machines.keys() - machines.keys():
            self.delete("nodes", ("", name))
            self.delete("resourceslices", ("", name))
        for name in machines.keys() - self.machines.keys():
            machine = machines[name]
            status = {"conditions": _READY[-1:], "allocatable": {"cpu": "96", "memory": "1Ti", "pods": "110"}}
            node = {
                "metadata": {"name": name, "labels": machine.labels},
                "spec": {"taints": machine.taints},
                "status": status,
            }
            self.put("nodes", ("", name), {"apiVersion": "v1", "kind": "Node"} | node)
            self.put("resourceslices", ("", name), device_slice(name, 0, machine.devices[0]))
        self.machines = machines


class Clusters:
    """A Datacenter for the simulated cloud."""

    def __init__(self, url, pki):
        self.url, self.authority, self.clusters, self.writes = url, pki.authority.read_bytes(), {}, 0
        self.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.tls.load_cert_chain(pki.certificate, pki.key)

    def run_cluster(self, name, machines):
        self.clusters.setdefault(name, Cluster(len(self.clusters))).set_machines(machines)
        return Kubeconfig(f"{self.url}/{name}", self.authority)

    async def keep_noting(self):
        while True:
            for each in list(self.clusters.values()):
                each.note_routes()
                await asyncio.sleep(0)
            await asyncio.sleep(1)

    def app(self):
        app = web.Application(client_max_size=2**24)
        app.router.add_route("*", "/{cluster}/{path:.*}", self._answer)
        return app

    async def _answer(self, request):
        cluster, path = self.clusters[request.match_info["cluster"]], request.match_info["path"]
        if not (match := _PATH.fullmatch(path)):
            return _json({}, 200 if path == "readyz" else 404)
        plural, key = match[2], (match[1] or "", match[3])
        if "watch" in request.query:
            return await self._watch(request, cluster, plural)
        if not key[1]:
            return self._list(request, cluster, plural)
        self.writes += request.method != "GET"
        found = cluster.get(plural, key)
        if request.method == "DELETE":
            found = cluster.delete(plural, key)
        elif "apply" in request.content_type:
            found = cluster.apply(plural, key, await request.json())
        elif found and request.method == "PATCH":
            found = cluster.put(plural, key, _merged(found, await request.json()))
        return _json(found or {}, 200 if found else 404)

    def _list(self, request, cluster, plural):
        node = request.query.get("fieldSelector", "").partition("spec.nodeName=")[2]
        items = (
            each for each in cluster.objects[plural].values() if not node or b'"nodeName":"%s"' % node.encode() in each
        )
        body = b'{"metadata":{"resourceVersion":"%d"},"items":[%s]}' % (cluster.version, b",".join(items))
        return web.Response(body=body, content_type="application/json")

    async def _watch(self, request, cluster, plural):
        stream, events = web.StreamResponse(), asyncio.Queue()
        for version, line in cluster.history[plural]:
            if version > int(request.query["resourceVersion"]):
                events.put_nowait(line)
        cluster.watchers[plural].append(events)
        bookmarks = asyncio.create_task(_send_bookmarks(cluster, events))
        with contextlib.suppress(OSError, TimeoutError):
            await stream.prepare(request)
            async with asyncio.timeout(int(request.query["timeoutSeconds"])):
                while True:
                    await stream.write(await events.get())
        bookmarks.cancel()
        cluster.watchers[plural].remove(events)
        return stream
