"""A NodePool's `limits` and `replicas`, as a pool's number of nodes."""

import re

from earmark.api import labels, quantity
from earmark.api.base import Json
from earmark.api.node_pool import MAX_POOL_NODES
from earmark.karpenter.fields import Field, Outcome
from earmark.karpenter.requirements import Need, listed

_FACTS = {"cpu": ("cpu", 1), "memory": ("memory", 2**20), labels.NVIDIA_GPU: ("gpu-count", 1)}
"""The label that states a machine's amount of each resource, and the label's unit."""
_ASSUMED = {"cpu": "16", "memory": "64Gi", "pods": "110", "ephemeral-storage": "100Gi"}
_ASSUMED_DEVICES = "8"
_SMALL_SIZES = ("nano", "micro", "small", "medium", "large")


def node_counts(node_pool: Field, needs: list[Need]) -> Json:
    """Return the pool's `maxNodeCount`, or its `nodeCount` if its size is fixed."""
    limits, replicas = node_pool["spec"]["limits"], node_pool["spec"]["replicas"]
    if (fixed := replicas.take(int)) is not None:
        if not 0 <= fixed <= MAX_POOL_NODES:
            raise replicas.malformed(f"must be from 0 to {MAX_POOL_NODES}")
        limits.drop("a pool of a fixed size has no other limit", "Nothing to do")
        if fixed:
            why = f"applying the pool launches {fixed} more at once, beside Karpenter's"
            replicas.note(Outcome.CAUTION, why, "Lower nodeCount, and raise it as you lower replicas")
        return {"nodeCount": fixed}
    counts = {name: _nodes_within(name, limit, node_pool, needs) for name, limit in limits.entries().items()}
    if not counts:
        why = f"it has no limits and a pool needs one, so maxNodeCount is {MAX_POOL_NODES}, the most that it can be"
        limits.note(Outcome.GUESSED, why, "Lower it to bound your bill")
    most = min([*counts.values(), MAX_POOL_NODES])
    return {"maxNodeCount": most} if most else {"nodeCount": 0}


def _nodes_within(resource: str, limit: Field, node_pool: Field, needs: list[Need]) -> int:
    amount = limit.amount()
    if resource == "nodes" or (not amount and resource in _ASSUMED):
        return amount // 1000
    if not amount:
        why = f"a pool cannot limit {resource}, so it may launch machines that have some"
        limit.drop(why, "Rule those machines out in requirements")
        return MAX_POOL_NODES
    if size := _largest(resource, needs):
        basis = "the largest that the requirements allow; smaller ones stop short of the limit"
    elif size := _average(resource, node_pool["status"]["resources"]):
        basis = "the average of those that run now; larger ones can pass the limit"
    else:
        size = quantity.millis(_ASSUMED.get(resource, _ASSUMED_DEVICES))
        basis = "which is a guess; larger ones can pass the limit"
    count = min(max(1, amount // size), MAX_POOL_NODES)
    each = quantity.text(size)
    why = f"a pool limits nodes and not {resource}. This comes to {count} if each has {each}, {basis}"
    limit.note(Outcome.APPROXIMATE, why, "Check maxNodeCount")
    return count


def _average(resource: str, used: Field) -> int:
    """Return the average amount on a NodePool's nodes in thousandths, or 0 if its status does not say."""
    if not (used["nodes"] and used[resource] and (nodes := used["nodes"].amount() // 1000)):
        return 0
    average = used[resource].amount() // nodes
    return -(-average // 1000) * 1000


def _largest(resource: str, needs: list[Need]) -> int:
    """Return the most that one allowed machine has in thousandths, or 0 if the requirements do not say."""
    if resource not in _FACTS:
        return 0
    fact, unit = _FACTS[resource]
    key = labels.INSTANCE_FACT + fact
    bounds = [
        int(need.values[0]) - (need.operator == "Lt")
        for need in needs
        if need.key == key and need.operator in ("Lt", "Lte")
    ]
    if (values := listed(needs, key)) and all(re.fullmatch("[0-9]{1,9}", value) for value in values):
        bounds.append(max(map(int, values)))
    for sized_by in (labels.INSTANCE_TYPE, labels.INSTANCE_FACT + "size") if resource == "cpu" else ():
        cpus = [_cpus_of(value.rpartition(".")[2]) for value in listed(needs, sized_by) or ()]
        if cpus and all(cpus):
            bounds.append(max(cpus))
    return max(0, min(bounds, default=0)) * unit * 1000


def _cpus_of(size: str) -> int:
    """Return the vCPUs that a size such as `2xlarge` usually has, or 0 for one such as `metal` that does not say."""
    if match := re.fullmatch("([0-9]{0,3})xlarge", size):
        return 4 * int(match[1] or 1)
    return 2 if size in _SMALL_SIZES else 0
