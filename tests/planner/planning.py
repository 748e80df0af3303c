"""Plans manifests, and feeds a plan's result back in."""

from collections import Counter
from datetime import timedelta

from earmark.files.manifests import Manifests
from earmark.files.what_if import read_pods
from earmark.planner.output import manifests
from earmark.planner.output.report import report
from earmark.planner.plan import plan
from earmark.planner.snapshot import Snapshots
from tests.builders import NOW, flattened


def _key(document):
    return document["kind"], document["metadata"].get("namespace"), document["metadata"]["name"]


class Planned:
    def __init__(self, *documents, now=NOW, live=False, save=True, settings=None):
        self.given, self.live, self.settings = {_key(each): each for each in flattened(documents)}, live, settings
        read = Manifests()
        for each in self.given.values():
            read.add("test", _running(each) if live and each["kind"] == "InferenceCluster" else each)
        self.errors = read.errors
        fleet = Snapshots(what_if=not live, settings=settings).take(read.objects.values(), *read_pods(read))
        self.plan = plan(fleet, now, save=save)
        self.report = report(self.plan)
        self.nodes = {each["name"]: each for each in self.report["nodes"]}
        self.cost = self.report["addedHourlyCost"]
        self.unplaced = {each["name"]: each["count"] for each in self.report["unplaced"]}
        self.reasons = {each["name"]: each["reason"] for each in self.report["unplaced"]}
        self.warnings = "\n".join(self.report["warnings"])

    def where(self, field, deployment=None):
        """Replicas, counted by a field of their first pod's node."""
        replicas = (each for each in self.report["replicas"] if deployment in (None, each["deployment"]))
        return Counter(self.nodes[each["pods"][0]["node"]][field] for each in replicas)

    def hosts(self, field, prefix=""):
        """Ordinary pods, counted by a field of their node."""
        return Counter(
            self.nodes[each["node"]][field] for each in self.report["pods"] if each["name"].startswith(prefix)
        )

    @property
    def types(self):
        return Counter(each["instanceType"] for each in self.report["nodes"])

    def bound(self):
        """Its pods, once the scheduler has done as it says, each with an owner."""
        for each in self.report["pods"]:
            pod = self.given["Pod", each["namespace"], each["name"]]
            metadata = {"ownerReferences": [{"kind": "ReplicaSet"}]} | pod["metadata"]
            yield pod | {"metadata": metadata, "spec": pod["spec"] | {"nodeName": each["node"]}}

    @property
    def seats(self):
        return {(each["namespace"], each["name"]): each["pods"] for each in self.report["replicas"]}

    def state(self):
        """The NodeGroups and ModelReplicas that exist once the plan is carried out."""
        replicas = [
            manifests.model_replica(self.plan, each)
            if each in self.plan.written
            else manifests.with_spare_mark(self.plan, each, self.given["ModelReplica", each.namespace, each.name])
            for each in self.plan.replicas
        ]
        return [*map(manifests.node_group, self.plan.groups), *replicas]

    def then(self, *changes, without=(), now=NOW, started=False, save=True):
        """The next plan. With `started`, every node has launched and every replica serves."""
        declared = [each for key, each in self.given.items() if key[0] not in ("NodeGroup", "ModelReplica", *without)]
        state = [_running(each, now) if started else each for each in self.state() if each["kind"] not in without]
        return Planned(declared, state, changes, now=now, live=self.live, save=save, settings=self.settings)

    def until_quiet(self, save=True):
        """This plan and each later one, as replicas start and settle, until nothing more changes."""
        step, quiet = self, 0
        for _ in range(200):
            yield step
            step = step.then(started=True, now=step.plan.now + timedelta(minutes=6), save=save)
            if (quiet := 0 if step.plan.written or step.plan.removed else quiet + 1) == 2:
                return
        raise AssertionError("it never settles")


def _running(document, now=NOW):
    status = {"conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": now.isoformat()}]}
    if document["kind"] == "NodeGroup":
        inside = {"reservationID": each["id"]} if (each := document["spec"].get("reservation")) else {}
        status["nodes"] = [
            {"name": each, "nodeName": each, "ready": True} | inside for each in document["spec"]["nodes"]
        ]
    return {"status": status} | document
