"""Teams' ordinary pods that ask for GPUs, and what a plan gives each team."""

from collections import Counter

from tests import builders as b

RESERVED_ONLY = {"karpenter.sh/capacity-type": "reserved"}
MACHINES = b.machine("big", 8, price=8), b.machine("small", 1, price=1)
BIG_ONLY = MACHINES, b.cluster("east", b.reserved_first("big", most=100))
BOTH = MACHINES, b.cluster("east", b.reserved_first("big", most=100), b.pool("small", most=100))


def slots(count=1, name="bought", **status):
    return b.reservation(name, count, of="big", **status)


def jobs(count, gpus=1, team="team", name=None, *, rents=True, **spec):
    """Pods that request GPUs as a resource."""
    spec |= {} if rents else {"nodeSelector": RESERVED_ONLY}
    return b.pods(count, name or team, namespace=team, extended={"nvidia.com/gpu": gpus}, **spec)


def backfill(count, gpus=1, team="batch", **options):
    return jobs(count, gpus, team, **{"priority": -10, "rents": False} | options)


def held(plan, *, reserved=None):
    """The pods on the plan's nodes, or only on the reserved or the rented ones, by name without its number."""
    nodes = (node for node in plan.nodes if reserved in (None, bool(node.reservation)))
    return dict(Counter(pod.name.rpartition("-")[0] for node in nodes for pod in node.pods))


def refusals(plan):
    return {problem for problems in plan.unschedulable.values() for problem in problems.values()}
