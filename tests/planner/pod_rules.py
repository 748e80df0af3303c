"""kube-scheduler's filters for affinity, anti-affinity and spread, written plainly. It shares no code with the planner.

A node is a dict with `name`, `labels` and `taints`, and a binding is a pod's manifest with its node.
"""

import random
from collections import Counter

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def _selects(selector, labels):
    tests = {
        "In": lambda value, values: value in values,
        "NotIn": lambda value, values: value not in values,
        "Exists": lambda value, _: value is not None,
    }
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        tests[test["operator"]](labels.get(test["key"]), test.get("values"))
        for test in selector.get("matchExpressions", [])
    )


def _matches(term, owner, other):
    own, theirs = owner["metadata"], other["metadata"]
    same_keys = all(own["labels"].get(key) == theirs["labels"].get(key) for key in term.get("matchLabelKeys", []))
    return own["namespace"] == theirs["namespace"] and same_keys and _selects(term["labelSelector"], theirs["labels"])


def _terms(pod, field):
    return pod["spec"].get("affinity", {}).get(field, {}).get(REQUIRED, [])


def _together(term, one, other):
    key = term["topologyKey"]
    return key in one["labels"] and one["labels"][key] == other["labels"].get(key)


def _is_selected(pod, node):
    return pod["spec"].get("nodeSelector", {}).items() <= node["labels"].items()


def _is_tolerated(pod, node):
    return {taint["key"] for taint in node["taints"]} <= {entry["key"] for entry in pod["spec"].get("tolerations", [])}


def _spread_allows(pod, node, nodes, bound):
    spreads = pod["spec"].get("topologySpreadConstraints", [])
    spreads = [spread for spread in spreads if spread["whenUnsatisfiable"] == "DoNotSchedule"]
    for spread in spreads:
        key = spread["topologyKey"]
        counted = [
            other
            for other in nodes
            if all(any_spread["topologyKey"] in other["labels"] for any_spread in spreads)
            if spread.get("nodeAffinityPolicy") == "Ignore" or _is_selected(pod, other)
            if spread.get("nodeTaintsPolicy") != "Honor" or _is_tolerated(pod, other)
        ]
        if node not in counted:
            return False
        counts = Counter({other["labels"][key]: 0 for other in counted})
        counts.update(home["labels"][key] for other, home in bound if _matches(spread, pod, other) and home in counted)
        fewest = min(counts.values()) if len(counts) >= spread.get("minDomains", 1) else 0
        if counts[node["labels"][key]] + _matches(spread, pod, pod) - fewest > spread["maxSkew"]:
            return False
    return True


def has_required_neighbours(pod, node, bound):
    terms = _terms(pod, "podAffinity")
    homes = [home for other, home in bound if all(_matches(term, pod, other) for term in terms)]
    if not any(term["topologyKey"] in home["labels"] for term in terms for home in homes):
        return all(_matches(term, pod, pod) and term["topologyKey"] in node["labels"] for term in terms)
    return all(any(_together(term, node, home) for home in homes) for term in terms)


def _anti_affinity_allows(pod, node, bound):
    return not any(
        _together(term, node, home) and _matches(term, owner, match)
        for other, home in bound
        for owner, match in ((pod, other), (other, pod))
        for term in _terms(owner, "podAntiAffinity")
    )


def allows(pod, node, nodes, bound):
    return (
        _is_selected(pod, node)
        and _is_tolerated(pod, node)
        and _anti_affinity_allows(pod, node, bound)
        and has_required_neighbours(pod, node, bound)
        and _spread_allows(pod, node, nodes, bound)
    )


def never_bound(bindings, running, nodes, new_nodes):
    """Return the pods that no order of binding, of those tried, puts on their nodes. The new nodes all come at once."""
    rng = random.Random(0)
    for _ in range(200):
        waiting, bound = rng.sample(bindings, len(bindings)), list(running)
        waiting.sort(key=lambda binding: rng.random() < 0.9 and "topologySpreadConstraints" not in binding[0]["spec"])
        for present in (nodes, nodes + new_nodes):
            while found := next((b for b in waiting if b[1] in present and allows(*b, present, bound)), None):
                waiting.remove(found)
                bound.append(found)
        if not waiting:
            break
    return [pod["metadata"]["name"] for pod, _ in waiting]
