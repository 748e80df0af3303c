"""Whether a proxy on a workload cluster is running, for the status of its cluster or its gateway."""

from earmark.api.base import Condition
from earmark.api.core import is_ready, why_not_ready
from earmark.api.reasons import ConditionReason
from earmark.api.route_table import ProxyRole
from earmark.controllers.runtime.conditions import met, unmet
from earmark.controllers.runtime.connections import Connection


def proxy_condition(connection: Connection, role: ProxyRole, type: str, reason: str) -> Condition:
    """Return a condition that holds, with the given reason, once the proxy has a ready pod and an address."""
    pods = connection.proxy_pods(role)
    if not any(map(is_ready, pods)):
        state = why_not_ready(pods[0]) if pods else "not made yet"
        return unmet(type, ConditionReason.INSTALLING, f"the {role}'s pod is {state}")
    if not connection.proxy_address(role):
        return unmet(type, ConditionReason.INSTALLING, f"the {role}'s load balancer has no address yet")
    return met(type, reason)
