"""Host ports. Each is modelled as a label of the pod, and anti-affinity on the host to those that clash with it."""

from earmark.api import labels
from earmark.api.pod import PodSpec
from earmark.matching.requirements import Need
from earmark.planner.demand.pod_topology import PodSelector, TopologyConstraint

_EVERY_ADDRESS = ("", "0.0.0.0")


def host_ports(spec: PodSpec) -> tuple[dict[str, str], tuple[TopologyConstraint, ...]]:
    """Return the labels and the constraints for a pod's ports.

    A port on one address clashes with the same port on that address or on all. An init container's port is free again
    by the time that the pod runs, so the scheduler counts only a sidecar's.
    """
    addresses: dict[str, set[str]] = {}
    for container in (*spec.containers, *(init for init in spec.init_containers if init.is_sidecar)):
        for port in container.ports:
            if number := port.host_port or (spec.host_network and port.container_port):
                addresses.setdefault(f"hostPort/{port.protocol or 'TCP'}/{number}", set()).add(port.host_ip)
    port_labels: dict[str, str] = {}
    clashes: list[Need] = []
    for key, given in addresses.items():
        if given.isdisjoint(_EVERY_ADDRESS):
            by_address = [f"{key}/{address}" for address in sorted(given)]
            port_labels |= {key: "some"} | dict.fromkeys(by_address, "")
            clashes += [(key, "In", ("",)), *((label, "Exists", ()) for label in by_address)]
        else:
            port_labels[key] = ""
            clashes.append((key, "Exists", ()))
    return port_labels, tuple(TopologyConstraint(PodSelector(None, (clash,)), labels.HOSTNAME) for clash in clashes)
