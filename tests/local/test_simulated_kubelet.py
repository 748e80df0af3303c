"""What a simulated machine reports, against figures worked out by hand."""

import pytest

from earmark.api.kinds import InvalidError, parse
from earmark.api.kubelet import Kubelet
from earmark.api.node_template import NodeTemplate
from earmark.clouds.purchases import MachineType, Purchases
from earmark.clouds.simulated_kubelet import node_resources

MIB = 2**20
STATED = {
    "name": "m5.xlarge",
    "capacity": {"cpu": 4, "memory": "16000Mi", "pods": 58, "hugepages-2Mi": "2000Mi"},
    "kubeReserved": {"cpu": "80m", "memory": "900Mi", "ephemeral-storage": "1Gi"},
}
MACHINE = parse(MachineType, STATED)


def test_reservations_thresholds_and_huge_pages_come_off_the_capacity():
    capacity, allocatable = node_resources(MACHINE, NodeTemplate())
    assert (capacity["memory"], capacity["ephemeral-storage"]) == (str(16000 * MIB), str(102320 * MIB))
    assert allocatable == {
        "cpu": "3920m",
        "memory": str((16000 - 900 - 100 - 2000) * MIB),
        "ephemeral-storage": str((102320 - 1024 - 10232) * MIB),
        "hugepages-2Mi": str(2000 * MIB),
        "pods": "58",
    }


def test_a_pools_settings_replace_those_of_the_image():
    settings = {
        "maxPods": 30,
        "podsPerCore": 5,
        "kubeReserved": {"memory": "500Mi", "pid": "1k"},
        "systemReserved": {"cpu": "100m"},
        "evictionHard": {"memory.available": "5%", "nodefs.available": "100%"},
    }
    _, allocatable = node_resources(MACHINE, NodeTemplate(disk_size_gb=20, kubelet=parse(Kubelet, settings)))
    assert allocatable == {
        "cpu": "3820m",
        "memory": str((16000 - 500 - 800 - 2000) * MIB),
        "ephemeral-storage": str((20400 - 1024) * MIB),
        "hugepages-2Mi": str(2000 * MIB),
        "pods": "20",
    }


@pytest.mark.parametrize(
    ("machines", "message"),
    [
        ([STATED, STATED], r"machineTypes\[1\]: m5.xlarge is listed twice"),
        ([STATED | {"capacity": {"cpu": 4}}], "must state cpu and memory"),
    ],
)
def test_a_wrong_machine_type_is_named(machines, message):
    with pytest.raises(InvalidError, match=message):
        parse(Purchases, {"machineTypes": machines})
