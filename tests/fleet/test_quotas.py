"""Two teams and a batch Job share one reservation, on the real scheduler."""

import pytest

from earmark.api import labels
from earmark.api.core import is_ready
from tests import builders as b
from tests.driving import as_list, becomes, condition, eventually
from tests.fleet.traffic import traffic

pytestmark = pytest.mark.fleet

EAST = "--context=east"
QUOTAS = b.quota("owner", {"bought": 2}), b.quota("borrower")


@pytest.fixture(scope="module", autouse=True)
def platform(fleet):
    fleet.buy(b.purchase(count=2, tags={"purpose": "inference"}))
    fleet.apply(b.reservation(count=None), QUOTAS, b.machine(), b.cluster("east", b.reserved_first()), b.gateway())
    for team in ("owner", "borrower"):
        fleet.apply(b.namespace(team), b.service(namespace=team))


def scale(fleet, team, replicas):
    fleet.apply(b.deployment(replicas=replicas, namespace=team))


def where(fleet, team):
    """The capacity type of each of a team's replicas, or None for one that is not ready."""
    replicas = fleet.items("modelreplicas", "-n", team)
    return [
        replica["status"]["capacityType"] if condition(replica)["status"] == "True" else None for replica in replicas
    ]


def figures(fleet, team):
    status = fleet.get(f"capacityquota/{team}").get("status", {})
    return {name: status[name] for name in ("guaranteed", "used", "borrowed", "lent", "rented") if status.get(name)}


def events(fleet, *scope):
    return [event for event in fleet.items(*scope, "events") if event["source"].get("component") == "earmark"]


def held_nodes(fleet):
    return [node for node in fleet.items(EAST, "nodes") if labels.HELD in str(node["spec"].get("taints"))]


def test_the_owner_scales_up_and_the_borrower_moves_to_on_demand_with_no_failed_request(fleet):
    for team in ("owner", "borrower"):
        scale(fleet, team, 1)
    for team in ("owner", "borrower"):
        fleet.until("-n", team, "ms/model")
        assert where(fleet, team) == ["reserved"]
    becomes(lambda: figures(fleet, "owner"), {"guaranteed": 2, "used": 1, "lent": 1})
    becomes(lambda: figures(fleet, "borrower"), {"used": 1, "borrowed": 1})

    with traffic(fleet, "owner/model", callers=2), traffic(fleet, "borrower/model", callers=2):
        scale(fleet, "owner", 2)
        becomes(lambda: (where(fleet, "owner"), where(fleet, "borrower")), (["reserved"] * 2, ["on-demand"]))

    becomes(lambda: figures(fleet, "owner"), {"guaranteed": 2, "used": 2})
    becomes(lambda: figures(fleet, "borrower"), {"used": 1, "rented": 1})
    assert fleet.until("capacityquota/owner")["reason"] == "Available"
    (told,) = events(fleet, "-n", "borrower")
    assert (told["reason"], "is moving" in told["message"], "owner" in told["message"]) == ("Reclaimed", True, False)
    becomes(lambda: held_nodes(fleet), [])


def batch_job():
    """A Job of one GPU with a negative priority, which may never rent, and the objects that it needs."""
    priority = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "batch"}}
    metadata = {"name": "train", "namespace": "batch"}
    requests = [{"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com"}}]
    claim = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": metadata}
    pod = b.pod(
        cpu="100m",
        priorityClassName="batch",
        restartPolicy="Never",
        nodeSelector={labels.CAPACITY_TYPE: "reserved"},
        tolerations=[{"key": labels.NVIDIA_GPU, "operator": "Exists"}],
        resourceClaims=[{"name": "gpu", "resourceClaimTemplateName": "train"}],
    )
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": {"template": {"spec": pod["spec"]}}}
    return (
        b.namespace("batch"),
        priority | {"value": -10},
        claim | {"spec": {"spec": {"devices": {"requests": requests}}}},
        job,
    )


def test_a_batch_pod_fills_an_idle_reservation_gives_it_back_and_returns(fleet):
    def running():
        return [pod["metadata"]["name"] for pod in fleet.items(EAST, "pods", "-n", "batch") if is_ready(pod)]

    scale(fleet, "borrower", 0)
    scale(fleet, "owner", 1)
    becomes(lambda: (where(fleet, "owner"), where(fleet, "borrower")), (["reserved"], []))
    fleet.kubectl(EAST, "apply", "-f", "-", input=as_list(batch_job()))
    (first,) = eventually(running)

    scale(fleet, "owner", 2)
    becomes(lambda: where(fleet, "owner"), ["reserved"] * 2)
    becomes(lambda: held_nodes(fleet), [])
    assert running() == []
    assert sum(group["spec"]["size"] for group in fleet.items("nodegroups") if "reservation" not in group["spec"]) == 0

    scale(fleet, "owner", 1)
    assert eventually(running) != [first]
    # The Job's next pod never took the GPU that was being freed, and the first was evicted and not deleted.
    (told,) = (event for event in events(fleet, EAST, "-n", "batch") if "because" in event["message"])
    assert (told["involvedObject"]["name"], "is being evicted" in told["message"]) == (first, True)
