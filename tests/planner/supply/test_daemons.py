"""What DaemonSets take of the nodes that they select, and which pods they keep away."""

import pytest

from earmark.planner.demand.cluster_pods import daemon_of
from earmark.planner.demand.daemons import daemon_record
from tests import builders as b
from tests.planner.live_fleet import claim_template, gpu_pods
from tests.planner.planning import Planned
from tests.planner.supply.test_expected_nodes import GPU, listing, room

ANYWHERE = [{"operator": "Exists"}]
POOLS = b.sized(), b.cluster("east", b.choosing("web", labels={"tier": "web"}))


def daemon(name="agent", namespace="team", cpu=0, memory="0", labels=None, **options):
    template = {"metadata": {"labels": labels}, "spec": b.pod(cpu=cpu, memory=memory, **options)["spec"]}
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata, "spec": {"template": template}}


def port(number, **fields):
    return {"containers": [{"ports": [{"containerPort": number, "hostPort": number} | fields]}]}


@pytest.mark.parametrize(
    ("agent", "pod", "fits"),
    [
        (port(8125, protocol="UDP"), port(8125, protocol="UDP"), False),
        (port(8125, protocol="UDP"), port(8125), True),
        (port(53, hostPort=0) | {"hostNetwork": True}, port(53), False),
        (port(53) | {"nodeSelector": {"tier": "batch"}}, port(53), True),
        ({"labels": {"app": "proxy"}}, b.apart("proxy"), False),
        (b.apart("web"), {"labels": {"app": "web"}}, False),
        (b.apart("web"), {"labels": {"app": "batch"}}, True),
    ],
)
def test_no_node_is_bought_for_a_pod_that_cannot_run_beside_its_daemons(agent, pod, fits):
    planned = Planned(POOLS, daemon(**agent), b.pod(**pod))
    assert (planned.errors, len(planned.nodes)) == ([], fits)
    assert fits or "conflict with a DaemonSet" in planned.reasons["pod"]


def test_such_a_pod_passes_over_a_running_node_for_a_pool_that_the_daemon_does_not_select():
    running = Planned(POOLS, daemon(nodeSelector={"tier": "web"}, **port(80)), b.pod("first"))
    two_pools = b.cluster("east", b.choosing("web", labels={"tier": "web"}), b.choosing("edge"))
    assert running.then(list(running.bound()), two_pools, b.pod(**port(80))).hosts("pool", "pod") == {"edge": 1}


CLAIM = {"resourceClaims": [{"name": "gpus", "resourceClaimTemplateName": "gpus-2"}], "tolerations": ANYWHERE}


@pytest.mark.parametrize("takes", [CLAIM, {"extended": {GPU: 2}, "tolerations": ANYWHERE}], ids=["claim", "resource"])
def test_the_gpus_of_a_daemon_go_to_no_replica_or_pod(takes):
    fleet = b.machine(gpus=8, capacity={GPU: 8}), b.cluster("east", b.pool()), claim_template(2), daemon(**takes)
    assert [len(Planned(fleet, b.deployment(replicas=count)).nodes) for count in (6, 7)] == [1, 2]
    assert [len(Planned(fleet, gpu_pods(count, 1)).nodes) for count in (6, 7)] == [1, 2]


def test_a_running_replica_stays_when_a_new_daemon_wants_all_its_gpus():
    running = Planned(b.machine(gpus=2), b.cluster("east", b.pool()), b.deployment(gpus=2)).then(started=True)
    (replica,) = (document for document in running.state() if document["kind"] == "ModelReplica")
    pods = [{"name": "engine", "engine": "main", "node": node} for node in running.nodes]
    serving = replica | {"status": replica["status"] | {"pods": pods}}
    after = running.then(serving, claim_template(2), daemon(**CLAIM), started=True)
    assert (after.seats, after.plan.removed) == (running.seats, {})


def test_a_daemon_that_would_stay_pending_takes_nothing():
    assert room(POOLS, claim_template(2), daemon(cpu=1, **CLAIM))[0] == 2000
    assert room(POOLS, daemon(cpu=1, extended={"example.com/fuse": 1}))[0] == 2000


@pytest.mark.parametrize(
    ("taint", "spec", "runs"),
    [
        ("node.kubernetes.io/disk-pressure", {}, True),
        ("node.kubernetes.io/network-unavailable", {}, False),
        ("node.kubernetes.io/network-unavailable", {"hostNetwork": True}, True),
        ("example.com/fuse", {"extended": {"example.com/fuse": 1}}, False),
        ("example.com/fuse", {"extended": {"example.com/fuse": 1}, "tolerations": ANYWHERE}, True),
    ],
)
def test_a_daemon_has_the_tolerations_that_its_controller_goes_by(taint, spec, runs):
    east = b.cluster("east", b.choosing(taints=[{"key": taint, "effect": "NoSchedule"}]))
    assert room(b.sized(**{"example.com/fuse": 5}), east, daemon(cpu=1, **spec))[0] == 2000 - 1000 * runs


# The kubelet of a g6.xlarge offers 3,920 millicores and 58 pods, and that of an e2-standard-4 offers 3,920 and 110.
@pytest.mark.parametrize(
    ("source", "daemons", "expected"),
    [
        ("EKS", [daemon("aws-node", "kube-system", "50m"), daemon("kube-proxy", "kube-system", "100m")], (3770, 56)),
        ("EKS", [daemon("aws-node", "kube-system", "50m")], (3720, 55)),
        ("EKS", [daemon("logs", "monitoring", "100m")], (3620, 54)),
        ("GKE", [daemon(f"agent-{index}", "kube-system", "20m") for index in range(4)], (3620, 100)),
        ("GKE", [daemon(f"agent-{index}", "kube-system", "40m") for index in range(12)], (3440, 98)),
    ],
)
def test_the_clouds_own_daemons_count_once(source, daemons, expected):
    cpu, _, pods, _ = room(listing(b.choosing(), source=source), daemons)
    assert (cpu, pods) == expected


def test_their_memory_counts_once_too():
    east = listing(b.choosing(), source="GKE")
    sizes = [room(east, daemon("logs", "kube-system", memory=memory))[1] for memory in ("0", "300Mi", "500Mi")]
    assert sizes == [12893, 12893, 12793]


def test_a_dump_knows_the_claims_and_ports_of_its_daemons():
    needs = daemon_of(daemon(**CLAIM, **port(80)), {("ResourceClaimTemplate", "team", "gpus-2"): claim_template(2)})
    east = b.cluster("east", b.pool()) | {"status": {"daemonSets": {"team/agent": daemon_record(needs)}}}
    planned = Planned(b.machine(gpus=4), east, b.deployment(replicas=3), b.pod(tolerations=ANYWHERE, **port(80)))
    assert (len(planned.nodes), planned.unplaced) == (2, {"pod": 1})


def test_a_record_of_an_earlier_release_counts_until_its_daemon_set_is_given():
    record = '{"metadata":{"namespace":"team"},"spec":{"containers":[{"resources":{"requests":{"cpu":"300m"}}}]}}'
    east = POOLS[1] | {"status": {"daemonSets": {"team/agent": record, "team/broken": "[1"}}}
    assert (room(POOLS[0], east)[0], room(POOLS[0], east, daemon(cpu="500m"))[0]) == (1700, 1500)
