"""How the time and the memory of `earmark savings` grow with the cluster. Exits 1 if either grows 15 times."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests import builders as b
from tests.audit.accounts import aws, odcr
from tests.savings import dumps as d

ZONES = ["us-east-1a", "us-east-1b", "us-east-1c"]
PODS_PER_NODE = 30
AGENTS = ("aws-node", "kube-proxy", "logs")
GPU_TAINT = {"key": d.GPU, "effect": "NoSchedule"}
CORES = (2, 4, 8, 16, 32, 48, 64, 96, 128, 192)


def holds(cores, gib_per_core):
    return {"cpu": f"{1000 * cores - 110}m", "memory": f"{int(950 * cores * gib_per_core)}Mi", "pods": "110"}


def instance_types(rng):
    """400 types in 40 families, and one with GPUs."""
    types = {"p5.48xlarge": (d.holds("p5.48xlarge"), 55)}
    for family in range(40):
        gib, level = (4, 8, 2)[family % 3], rng.uniform(0.95, 1.3)
        for cores in CORES:
            types[f"m{family}i.{cores}x"] = holds(cores, gib), round(level * cores * (0.034 + 0.0042 * gib), 4)
    return types


def as_served(pod, rng):
    """Add what a real pod carries and a plan does not read, which is most of a dump."""
    token = f"kube-api-access-{rng.getrandbits(24):06x}"
    stamp = b.stamp(days=-3)
    pod["metadata"] |= {"uid": f"{rng.getrandbits(128):032x}", "creationTimestamp": stamp, "resourceVersion": "1"}
    pod["spec"]["containers"][0] |= {
        "env": [{"name": f"SETTING_{index}", "value": f"value-{index}" * 3} for index in range(10)],
        "volumeMounts": [{"name": token, "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"}],
        "readinessProbe": {"httpGet": {"path": "/healthz", "port": 8080, "scheme": "HTTP"}, "periodSeconds": 10},
    }
    sources = [{"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}}, {"configMap": {"name": "ca"}}]
    pod["spec"].setdefault("volumes", []).append({"name": token, "projected": {"sources": sources}})
    kinds = ("PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled")
    running = {"name": "main", "ready": True, "containerID": f"containerd://{rng.getrandbits(256):064x}"}
    pod["status"] |= {
        "conditions": [{"type": kind, "status": "True", "lastTransitionTime": stamp} for kind in kinds],
        "containerStatuses": [running | {"state": {"running": {"startedAt": stamp}}}],
    }
    return pod


def volume(name, zone):
    terms = [{"matchExpressions": [{"key": d.ZONE, "operator": "In", "values": [zone]}]}]
    spec = {"accessModes": ["ReadWriteOnce"]}
    bound = {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
    return [
        d.built_in("v1", "PersistentVolumeClaim", name, "team", metadata=bound, spec=spec | {"volumeName": name}),
        d.built_in(
            "v1", "PersistentVolume", name, spec=spec | {"nodeAffinity": {"required": {"nodeSelectorTerms": terms}}}
        ),
    ]


def a_cluster(nodes):
    """A tenth of the nodes have GPUs, and half of those have an idle slot. There is a workload for every 30 pods."""
    rng = random.Random(1)
    types = instance_types(rng)
    gpus = ("karpenter.k8s.aws/instance-category", "In", ["p"])
    objects = [d.node_pool("gpu", requirements=[gpus], taints=[GPU_TAINT])]
    objects += [d.node_pool(requirements=[("karpenter.k8s.aws/instance-category", "In", ["m"])], limits={"cpu": 10**6})]
    objects += [b.instance_type(name, price, capacity=capacity) for name, (capacity, price) in types.items()]
    cores = [rng.choice([0.1, 0.25, 0.25, 0.5, 0.5, 1]) for _ in range(nodes)]
    objects += [d.budget(1, f"app{app}") for app in range(0, nodes, 5)]
    for index in range(nodes):
        name, zone, has_gpus = f"node{index}", ZONES[index % 3], index % 10 == 0
        of = "p5.48xlarge" if has_gpus else f"m{3 * rng.randrange(3)}i.{rng.choice([32, 32, 48])}x"
        status = dict.fromkeys(("allocatable", "capacity"), types[of][0])
        pool, taints = ("gpu", [GPU_TAINT]) if has_gpus else ("default", [])
        hostname = {"kubernetes.io/hostname": name}
        objects.append(d.bare_node(name, of, pool, zone, hostname, status=status, taints=taints))
        pods = [d.agent(name, 0.05, agent) for agent in AGENTS]
        pods += [d.pod(f"model-{name}", name, 64, 8)] if has_gpus else []
        for app in rng.sample(range(nodes), PODS_PER_NODE - len(pods)):
            title = f"app{app}-{name}"
            wish = {0: b.spread(f"app{app}", skew=2), 1: b.apart(f"app{app}")}.get(app % 10, {})
            if app % 50 == 2:
                objects += volume(title, zone)
                wish = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": title}}]}
            owner = None if rng.random() < 0.002 else "ReplicaSet"
            pods.append(d.pod(title, name, cores[app], owner=owner, **wish))
        objects += [as_served(pod, rng) for pod in pods]
    slots = nodes // 20
    return [{"apiVersion": "v1", "kind": "List", "items": objects}, *aws([odcr("cr-1", slots, slots)], [])]


def save(nodes, folder):
    for index, document in enumerate(a_cluster(nodes)):
        Path(folder, f"{index}.json").write_text(json.dumps(document, indent=4))


def measure(nodes, repeats):
    """Return the least seconds and MiB of the whole command, from its start to its end."""
    with tempfile.TemporaryDirectory() as folder:
        # Another process makes the files, as a child's peak memory starts from its parent's.
        subprocess.run(
            [sys.executable, "-m", "benchmarks.savings", "--nodes", str(nodes), "--save", folder], check=True
        )
        mebibytes, runs = sum(path.stat().st_size for path in Path(folder).iterdir()) / 2**20, []
        command = [sys.executable, "-m", "earmark", "savings", "-f", folder, "--at", b.stamp(), "-o", "json"]
        for _ in range(repeats):
            started = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                report = json.load(process.stdout)
                peak = os.wait4(process.pid, 0)[2].ru_maxrss
            runs.append((time.perf_counter() - started, peak / (2**20 if sys.platform == "darwin" else 2**10)))
    current, planned = report["currentHourlyCost"], report["plannedHourlyCost"]
    assert (report["rentedNodes"], report["unread"]) == (nodes, [])
    assert {"UseReservation", "Repack"} <= {step["action"] for step in report["steps"]}
    seconds, peak = map(min, zip(*runs, strict=True))
    print(f"{nodes} nodes, {nodes * PODS_PER_NODE} pods, {mebibytes:.0f} MiB of JSON: {seconds:.1f} s, {peak:.0f} MiB")
    print(f"    ${current:.0f} an hour becomes ${planned:.0f}, {1 - planned / current:.1%} less")
    return seconds, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--save", metavar="FOLDER", help="Only write the cluster's files.")
    args = parser.parse_args()
    if args.save:
        return save(args.nodes, args.save)
    small, large = measure(args.nodes // 10, args.repeats), measure(args.nodes, args.repeats)
    times, memory = large[0] / small[0], large[1] / small[1]
    print(f"Ten times the cluster takes {times:.1f} times as long and {memory:.1f} times the memory")
    return max(times, memory) > 15


if __name__ == "__main__":
    sys.exit(main())
