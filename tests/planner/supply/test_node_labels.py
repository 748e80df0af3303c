"""The labels that the planner expects on a node before it is bought."""

from datetime import timedelta

import pytest

from earmark.api.instance_type import DETAILED_FACTS
from earmark.api.platform_labels import cluster_wide_labels
from earmark.clouds.aws.catalogue import spec_of
from earmark.matching.requirements import meets
from tests import builders as b
from tests.clouds.standins.ec2 import shape
from tests.planner.live_fleet import daemon_set
from tests.planner.planning import Planned

FACT, GKE, EKS = "karpenter.k8s.aws/instance-", "cloud.google.com/", "eks.amazonaws.com/"
ZONE, ZONE_ID, HOSTNAME = "topology.kubernetes.io/zone", "topology.k8s.aws/zone-id", "kubernetes.io/hostname"
ZONES, ZONE_IDS = ["us-east-1a", "us-east-1b"], {"us-east-1a": "use1-az6", "us-east-1b": "use1-az1"}
BETA = "beta.kubernetes.io/"
WORKLOAD_IDENTITY = "iam.gke.io/gke-metadata-server-enabled"


def described(name, maker, gigahertz, gigabits, **more):
    processor = {"SupportedArchitectures": ["x86_64"], "Manufacturer": maker, "SustainedClockSpeedInGhz": gigahertz}
    network = {
        "NetworkPerformance": "Up to 25 Gigabit",
        "NetworkCards": [{"BaselineBandwidthInGbps": gigabits}],
        "EncryptionInTransitSupported": name != "c4.xlarge",
    }
    return (
        shape(name, 4, 16)
        | {"GpuInfo": {}, "Hypervisor": "nitro", "ProcessorInfo": processor, "NetworkInfo": network}
        | more
    )


OPTIMIZED = {"EbsOptimizedSupport": "default", "EbsOptimizedInfo": {"MaximumBandwidthInMbps": 10000}}
SHAPES = [  # The cheapest first.
    described("c4.xlarge", "Intel", 2.9, 0.75, Hypervisor="xen", InstanceStorageInfo={"NvmeSupport": "unsupported"}),
    described("c6a.xlarge", "AMD", 3.6, 1.562),
    described("c7i-flex.xlarge", "Intel", 3.2, 0.781, EbsInfo=OPTIMIZED),
    described("i4i.xlarge", "Intel", 3.5, 1.875, InstanceStorageInfo={"NvmeSupport": "required", "TotalSizeInGB": 937}),
    described("inf1.xlarge", "Intel", 2.5, 5, NeuronInfo={"NeuronDevices": [{"Name": "Inferentia", "Count": 1}]}),
]
SPECS = {found["InstanceType"]: spec_of(found, 1 + rank, 0.5, ZONES, ZONE_IDS) for rank, found in enumerate(SHAPES)}


def saved(*, by_first_release=False):
    """What `earmark catalog` prints."""
    for name, spec in SPECS.items():
        document = b.instance_type(name) | {"spec": spec.dump()}
        document["metadata"]["annotations"] = {"earmark.dev/from-catalogue": "true"}
        if by_first_release:
            del document["spec"]["zoneIds"]
            document["spec"]["labels"] = without_details(spec.labels)
        yield document


def without_details(labels):
    added = (*DETAILED_FACTS, "capability-flex", "tenancy")
    return {key: value for key, value in labels.items() if key.removeprefix(FACT) not in added}


def from_files(*pools):
    return [*saved(), b.cluster("east", *pools)]


def from_status(*pools):
    catalogue = {name: spec.shortened().dump() for name, spec in SPECS.items()}
    return b.cluster("east", *pools) | {"status": {"catalogue": catalogue, "zoneIds": ZONE_IDS}}


def requiring(*needs, **fields):
    return b.choosing(requirements=[{"key": k, "operator": o, "values": v} for k, o, v in needs], **fields)


@pytest.mark.parametrize("platform", [from_files, from_status])
@pytest.mark.parametrize(
    ("fact", "operator", "values", "expected"),
    [
        ("hypervisor", "NotIn", ["xen"], "c6a.xlarge"),
        ("encryption-in-transit-supported", "In", ["true"], "c6a.xlarge"),
        ("cpu-manufacturer", "NotIn", ["intel"], "c6a.xlarge"),
        ("cpu-sustained-clock-speed-mhz", "Gt", ["3599"], "c6a.xlarge"),
        ("capability-flex", "NotIn", ["false"], "c7i-flex.xlarge"),
        ("ebs-bandwidth", "In", ["10000"], "c7i-flex.xlarge"),
        ("network-bandwidth", "Gt", ["1562"], "i4i.xlarge"),
        ("local-nvme", "Exists", [], "i4i.xlarge"),
        ("local-nvme", "Lt", ["1000"], "i4i.xlarge"),
        ("local-nvme", "DoesNotExist", [], "c4.xlarge"),
        ("accelerator-name", "In", ["inferentia"], "inf1.xlarge"),
        ("accelerator-manufacturer", "In", ["aws"], "inf1.xlarge"),
        ("accelerator-count", "Gt", ["0"], "inf1.xlarge"),
        ("tenancy", "In", ["default"], "c4.xlarge"),
    ],
)
def test_pods_pools_and_overlays_select_by_karpenters_labels(platform, fact, operator, values, expected):
    need = FACT + fact, operator, values
    by_pod = Planned(platform(b.choosing()), b.pod(**b.on_nodes([need])))
    by_pool = Planned(platform(requiring(need)), b.pod())
    cheaper = b.overlay(requirements=requiring(need)["requirements"], priceAdjustment="-90%")
    by_overlay = Planned(platform(b.choosing()), cheaper, b.pod())
    assert by_pod.types == by_pool.types == by_overlay.types == {expected: 1}
    assert meets(by_pod.state()[0]["spec"]["typeLabels"].get(need[0]), operator, values)


@pytest.mark.parametrize(
    ("more", "fact", "expected"),
    [
        ({"NetworkInfo": {"NetworkPerformance": "4x 100 Gigabit"}}, "network-bandwidth", "400000"),
        ({"NetworkInfo": {"NetworkPerformance": "12.5 Gigabit"}}, "network-bandwidth", "12500"),
        ({"NetworkInfo": {"NetworkPerformance": "Moderate"}}, "network-bandwidth", None),
        ({"EbsInfo": OPTIMIZED | {"EbsOptimizedSupport": "supported"}}, "ebs-bandwidth", None),
        ({"BareMetal": True, "Hypervisor": None}, "hypervisor", ""),
        ({"InstanceType": "u-6tb1.56xlarge"}, "generation", "1"),
        ({"InstanceType": "p6-b200.48xlarge"}, "generation", "6"),
    ],
)
def test_a_fact_is_spelt_as_karpenter_spells_it(more, fact, expected):
    assert spec_of(SHAPES[1] | more, 1, 1).shortened().all_labels.get(FACT + fact) == expected


@pytest.mark.parametrize(
    ("value", "operator", "bounds", "expected"),
    [
        ("8", "Gte", ["8"], True),
        ("8", "Lte", ["7"], False),
        ("08", "Gt", ["-1"], True),
        ("1_000", "Gt", ["5"], False),
        ("9" * 19, "Gt", ["5"], False),
        ("8", "Gt", ["1", "2"], False),
        (None, "Lt", ["5"], False),
    ],
)
def test_numbers_are_compared_as_the_scheduler_compares_them(value, operator, bounds, expected):
    assert meets(value, operator, bounds) is expected


def node_for(source, *needs, status=None, **pool):
    """Return the zone and capacity type of a pod's node, or the reason why it gets none."""
    name, region = ("m5.large", "us-east-1") if source == "EKS" else ("n2-standard-2", "us-central1")
    zones = ZONES if source == "EKS" else ["us-central1-a", "us-central1-b"]
    pool = {"zones": zones, "capacityTypes": ["spot", "on-demand"]} | pool
    cluster = b.cluster("east", b.choosing(**pool), source=source, region=region) | {"status": status or {}}
    machine = b.instance_type(name, 1, capacity={"cpu": 2, "memory": "8Gi"}, spotPrice="0.5")
    planned = Planned(machine, cluster, b.pod(**b.on_nodes(needs)))
    return next(
        (f"{node['zone']} {node['capacityType']}" for node in planned.nodes.values()), planned.reasons.get("pod")
    )


@pytest.mark.parametrize(
    ("source", "need", "expected"),
    [
        ("EKS", ("beta.kubernetes.io/instance-type", "In", ["m5.large"]), "us-east-1a spot"),
        ("EKS", ("beta.kubernetes.io/arch", "NotIn", ["amd64"]), "node selector not matched"),
        ("EKS", ("failure-domain.beta.kubernetes.io/zone", "NotIn", ["us-east-1a"]), "us-east-1b spot"),
        ("EKS", ("topology.ebs.csi.aws.com/zone", "In", ["us-east-1b"]), "us-east-1b spot"),
        ("EKS", (f"{EKS}capacityType", "NotIn", ["SPOT"]), "us-east-1a on-demand"),
        ("EKS", (f"{EKS}compute-type", "NotIn", ["fargate"]), "us-east-1a spot"),
        ("EKS", (f"{EKS}nodegroup", "Exists", []), "us-east-1a spot"),
        ("EKS", (f"{EKS}nodegroup", "NotIn", ["system"]), "us-east-1a spot"),
        ("EKS", (f"{EKS}nodegroup", "In", ["system"]), "node selector not matched"),
        ("EKS", (f"{EKS}nodegroup", "DoesNotExist", []), "node selector not matched"),
        ("EKS", (f"{EKS}nodegroup-image", "NotIn", ["ami-0bad"]), "label not known"),
        ("EKS", (HOSTNAME, "Exists", []), "us-east-1a spot"),
        ("EKS", (HOSTNAME, "NotIn", ["ip-10-0-0-1"]), "us-east-1a spot"),
        ("EKS", (HOSTNAME, "In", ["ip-10-0-0-1"]), "node selector not matched"),
        ("EKS", (ZONE_ID, "NotIn", ["use1-az3"]), "earmark catalog"),
        ("EKS", ("karpenter.k8s.aws/ec2nodeclass", "Exists", []), "node selector not matched"),
        ("EKS", (f"{GKE}gke-nodepool", "Exists", []), "node selector not matched"),
        ("GKE", (f"{GKE}gke-spot", "DoesNotExist", []), "us-central1-a on-demand"),
        ("GKE", (f"{GKE}gke-provisioning", "In", ["spot"]), "us-central1-a spot"),
        ("GKE", (f"{GKE}machine-family", "NotIn", ["n2"]), "node selector not matched"),
        ("GKE", (f"{GKE}gke-os-distribution", "In", ["cos"]), "us-central1-a spot"),
        ("GKE", ("topology.gke.io/zone", "In", ["us-central1-b"]), "us-central1-b spot"),
        ("GKE", (WORKLOAD_IDENTITY, "DoesNotExist", []), "label not known"),
    ],
)
def test_a_pod_selects_by_what_the_platform_adds(source, need, expected):
    assert expected in node_for(source, need)


@pytest.mark.parametrize("key", [ZONE, ZONE_ID, "topology.ebs.csi.aws.com/zone"])
def test_a_zone_that_the_driver_chooses_is_unknown_and_not_absent(key):
    assert "list the pool's zones" in node_for("EKS", (key, "NotIn", ["us-east-1a"]), zones=[])
    assert node_for("EKS", (key, "Exists", []), zones=[]) == " spot"


@pytest.mark.parametrize("platform", [from_files, from_status])
def test_a_zone_is_selected_by_its_id(platform):
    need = ZONE_ID, "In", ["use1-az1"]
    by_pod = Planned(platform(b.choosing(zones=ZONES)), b.pod(**b.on_nodes([need])))
    by_pool = Planned(platform(requiring(need, zones=ZONES)), b.pod())
    assert "list the pool's zones" in Planned(platform(requiring(need)), b.pod()).reasons["pod"]
    assert by_pod.hosts("zone") == by_pool.hosts("zone") == {"us-east-1b": 1}


@pytest.mark.parametrize(
    ("values", "expected"),
    [(["true", None], "us-central1-a"), ([None], "node selector not matched"), (["true", "false"], "label not known")],
)
def test_what_a_gke_cluster_puts_on_every_node_is_learnt_from_its_nodes(values, expected):
    nodes = [{f"{GKE}gke-nodepool": "default"} | ({WORKLOAD_IDENTITY: value} if value else {}) for value in values]
    status = {"nodeLabels": cluster_wide_labels(nodes)}
    assert expected in node_for("GKE", (WORKLOAD_IDENTITY, "In", ["true"]), status=status)


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ({f"{GKE}gke-provisioning": "standard"}, "n2-standard-4"),
        ({f"{GKE}gke-spot": "true"}, "n2-standard-2"),
        ({WORKLOAD_IDENTITY: "true"}, "n2-standard-4"),
        ({HOSTNAME: "one-old-node"}, "n2-standard-2"),
    ],
)
def test_a_daemon_set_is_charged_to_every_node_that_it_may_select(selector, expected):
    agent = daemon_set(cpu=1)
    agent["spec"]["template"]["spec"]["nodeSelector"] = selector
    types = b.sized("n2-standard-2", 2, price=1), b.sized("n2-standard-4", 4, price=2)
    assert Planned(types, b.cluster("east", b.choosing(), source="GKE"), agent, b.pod(cpu="1500m")).types == {
        expected: 1
    }


def test_a_reservation_of_dedicated_machines_says_so():
    bought = b.reservation(of="c6a.xlarge", tenancy="dedicated")
    pool = b.choosing(capacityTypes=["reserved", "on-demand"], reservationSelectorTerms=[{"name": "bought"}])
    pods = [b.pod(tenancy, nodeSelector={f"{FACT}tenancy": tenancy}) for tenancy in ("dedicated", "default")]
    planned = Planned(from_files(pool), bought, pods)
    assert (planned.hosts("capacityType", "dedicated"), planned.hosts("capacityType", "default")) == (
        {"reserved": 1},
        {"on-demand": 1},
    )


def test_a_catalogue_of_the_first_release_loads_and_its_missing_facts_are_unknown():
    old, not_xen = list(saved(by_first_release=True)), (f"{FACT}hypervisor", "NotIn", ["xen"])
    planned = Planned(old, b.cluster("east", b.choosing()), b.pod("any"), b.pod("picky", **b.on_nodes([not_xen])))
    assert (planned.errors, planned.types, planned.unplaced) == ([], {"c4.xlarge": 1}, {"picky": 1})
    assert "run `earmark catalog` again" in planned.reasons["picky"]
    assert "run `earmark catalog` again" in Planned(old, b.cluster("east", requiring(not_xen)), b.pod()).reasons["pod"]


@pytest.mark.parametrize("is_catalogue_new", [True, False])
@pytest.mark.parametrize(
    "need", [(f"{FACT}hypervisor", "NotIn", ["xen"]), (f"{BETA}instance-type", "NotIn", ["c4.xlarge"])]
)
def test_a_node_of_the_first_release_stays_though_a_new_label_rules_its_type_out(is_catalogue_new, need):
    first = Planned(from_files(b.choosing()), b.pod(cpu=3))
    running = first.then(list(first.bound()), started=True)
    (group,) = (document for document in running.given.values() if document["kind"] == "NodeGroup")
    group["spec"]["typeLabels"] = without_details(group["spec"]["typeLabels"])
    cluster = b.cluster("east", requiring(need))
    changes = cluster, list(saved(by_first_release=not is_catalogue_new)), group
    upgraded = running.then(changes, now=b.NOW + timedelta(days=1))
    for step in upgraded.until_quiet():
        assert (step.nodes.keys(), step.plan.nominated["east"]) == (running.nodes.keys(), {})
    grown = upgraded.then(list(saved()), b.pod("second", cpu=3), started=True)
    assert grown.hosts("instanceType", "second") == {"c6a.xlarge": 1}
    assert upgraded.then(without=["Pod"], started=True).nodes == {}
