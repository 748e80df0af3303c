"""Each field of Karpenter's objects is carried over or named."""

import copy

import pytest

from earmark.files.documents import Document
from earmark.files.manifests import read_manifests
from earmark.karpenter.convert import convert
from tests.karpenter.objects import CAPACITY_TYPE, FACT, FULL, RESOLVED, ZONE, Imported, need, node_class, node_pool

GPU = "nvidia.com/gpu"


def places(value, path=()):
    yield path, value
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for step, child in children:
        yield from places(child, (*path, step))


def changed(path, new):
    objects = holder = copy.deepcopy(FULL)
    for step in path[:-1]:
        holder = holder[step]
    holder[path[-1]] = new
    return objects


def test_a_pool_gets_the_fields_of_both_objects():
    imported = Imported(*FULL)
    assert imported.pool == {
        "name": "earmark-batch",
        "requirements": [need(FACT + "cpu", "Lt", "33")],
        "zones": ["eu-west-1a", "eu-west-1b", "eu-west-1c"],
        "capacityTypes": ["reserved", "on-demand"],
        "reservationSelectorTerms": [{"id": "cr-0a"}],
        "maxNodeCount": 20,
        "labels": {"team": "search"},
        "taints": [{"key": "a", "value": "b", "effect": "NoSchedule"}],
        "expireAfter": "24h",
        "diskSizeGb": 80,
        "kubelet": {"maxPods": 50, "kubeReserved": {"cpu": "200m"}},
        "userData": "#!/bin/sh\necho hunter2\n",
        "tags": {"owner": "search"},
    }
    assert imported.spec["disruption"] == FULL[0]["spec"]["disruption"]
    assert imported.spec["cluster"]["eks"] == {
        "region": "eu-west-1",
        "name": "blue",
        "subnetIds": ["subnet-1", "subnet-2", "subnet-3"],
        "securityGroupIds": ["sg-0000000a"],
    }
    assert "pods" not in imported.spec
    assert "race" in imported.said("capacityReservationSelectorTerms")
    assert "stay Karpenter's" in imported.said("metadata.name")
    assert imported.said("minValues", "NotCarried")


def test_a_field_of_a_later_release_is_carried_or_named_wherever_it_is():
    mappings = [(path, value) for path, value in places(FULL) if isinstance(value, dict) and "status" not in path]
    assert len(mappings) > 25
    for path, value in mappings:
        if "SelectorTerms" in str(path) and path[-1] == "tags":
            continue  # Another key there is another tag to select by, and the status has the outcome.
        result = Imported(*changed((*path, "novel"), "7")).result
        notes = [note for note in result.notes if "novel" in note.path or "keys must be among" in note.why]
        assert notes or "novel" in str(result.manifests), (path, value)


@pytest.mark.parametrize("bad", [7.5, True, "", "\x1b${x}", ["x"], {"x": []}, -1, 10**30])
def test_any_value_anywhere_gives_valid_manifests_or_an_error_that_names_the_file(bad):
    for path, _ in places(FULL):
        if len(path) > 1 and path[1] != "kind":
            result = Imported(*changed(path, bad)).result
            assert read_manifests([Document("out", result.manifests)]).errors == []
            assert bool(result.manifests) != bool(result.errors)
            assert all(error.startswith(("saved.yaml", "no NodePool")) for error in result.errors), path
            assert "hunter2" not in str([result.notes, result.errors])


def test_karpenters_defaults_are_spelt_out():
    imported = Imported(node_pool())
    assert imported.spec["disruption"] == {"budgets": [{"nodes": "10%"}]}
    expected = {"expireAfter": "720h", "diskSizeGb": 20, "capacityTypes": ["on-demand"], "maxNodeCount": 5000}
    assert expected.items() <= imported.pool.items()
    assert "may launch spot" in imported.said("requirements")
    assert imported.said("limits", "Guessed")


def test_a_pool_that_states_no_capacity_type_has_spot_if_it_runs_some():
    labels = {"karpenter.sh/nodepool": "batch", CAPACITY_TYPE: "spot"}
    claim = {"apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", "metadata": {"name": "a", "labels": labels}}
    assert Imported(node_pool(), claim).pool["capacityTypes"] == ["on-demand", "spot"]


def test_reserved_without_terms_selects_no_reservation():
    imported = Imported(node_pool(need(CAPACITY_TYPE, "In", "reserved", "spot")))
    assert imported.pool["capacityTypes"] == ["spot"]
    assert "only rents" in imported.said("requirements")


def test_every_operator_is_carried():
    needs = [
        need(FACT + "family", "In", "m6i", "c6i"),
        need(FACT + "size", "NotIn", "metal"),
        need(FACT + "local-nvme", "Exists"),
        need(FACT + "gpu-count", "DoesNotExist"),
        *(need(FACT + "memory", operator, "4096") for operator in ("Gt", "Gte", "Lt", "Lte")),
    ]
    assert Imported(node_pool(*needs)).pool["requirements"] == needs


@pytest.mark.parametrize(
    ("fields", "zones"),
    [
        ([need(ZONE, "In", "eu-west-1b", "eu-west-1z")], "b"),
        ([need(ZONE, "NotIn", "eu-west-1b")], "ac"),
        ([need("topology.k8s.aws/zone-id", "In", "euw1-az3")], "c"),
        ([need("failure-domain.beta.kubernetes.io/zone", "In", "eu-west-1a")], "a"),
    ],
)
def test_zones_are_those_that_are_allowed_and_have_a_subnet(fields, zones):
    assert Imported(node_pool(*fields)).pool["zones"] == [f"eu-west-1{letter}" for letter in zones]


@pytest.mark.parametrize(
    "restriction",
    [
        need(ZONE, "NotIn", "eu-west-1a"),
        need("topology.k8s.aws/zone-id", "In", "a"),
        need(FACT + "novel", "NotIn", "a"),
    ],
)
def test_a_restriction_that_cannot_be_kept_is_named(restriction):
    assert Imported(node_pool(restriction), node_class(status={})).said("requirements[0]")


def test_labels_and_requirements_are_one_thing():
    labels = {CAPACITY_TYPE: "spot", "node-role.kubernetes.io/batch": "yes", "karpenter.k8s.aws/ec2nodeclass": "main"}
    imported = Imported(node_pool(need("tier", "In", "gold", "silver"), need("shard", "Exists"), labels=labels))
    assert (imported.pool["labels"], imported.pool["capacityTypes"]) == ({"tier": "gold"}, ["spot"])
    for path in ("requirements[0]", "requirements[1]", "[node-role.kubernetes.io/batch]", "ec2nodeclass]"):
        assert imported.said(path)


@pytest.mark.parametrize(
    ("fields", "counts"),
    [
        (node_pool(limits={"nodes": "7", "cpu": 1000}), {"maxNodeCount": 7}),
        (node_pool(need(FACT + "gpu-count", "In", "1", "4"), limits={GPU: 24}), {"maxNodeCount": 6}),
        (node_pool(need(FACT + "size", "In", "large", "2xlarge"), limits={"cpu": "1k"}), {"maxNodeCount": 125}),
        (node_pool(need(FACT + "memory", "Lte", "8192"), limits={"memory": "1Ti"}), {"maxNodeCount": 128}),
        (node_pool(limits={"cpu": 400}, status={"resources": {"cpu": "80", "nodes": "2"}}), {"maxNodeCount": 10}),
        (node_pool(limits={"cpu": 2}), {"maxNodeCount": 1}),
        (node_pool(limits={"cpu": 0}), {"nodeCount": 0}),
        (node_pool(replicas=3), {"nodeCount": 3}),
    ],
)
def test_limits_become_a_number_of_nodes(fields, counts):
    assert {key: value for key, value in Imported(fields).pool.items() if key.endswith("odeCount")} == counts


def test_v1beta1_has_some_fields_elsewhere():
    disruption = {"consolidationPolicy": "WhenUnderutilized", "expireAfter": "Never"}
    pool = node_pool(template={"nodeClassRef": {"name": "main"}, "kubelet": {"maxPods": 30}}, disruption=disruption)
    old_class = node_class(amiFamily="AL2", amiSelectorTerms=[], userData="/etc/eks/bootstrap.sh")
    imported = Imported(
        pool | {"apiVersion": "karpenter.sh/v1beta1"}, old_class | {"apiVersion": "karpenter.k8s.aws/v1beta1"}
    )
    assert (imported.pool["expireAfter"], imported.pool["kubelet"]) == ("Never", {"maxPods": 30})
    assert "userData" not in imported.pool
    assert all(imported.said(path, "NotCarried") for path in ("amiFamily", "userData", "metadataOptions"))


@pytest.mark.parametrize(
    ("disruption", "reasons"),
    [
        ({"consolidationPolicy": "WhenEmpty"}, ["Underutilized"]),
        ({"consolidateAfter": "Never"}, ["Empty", "Underutilized"]),
    ],
)
def test_a_ban_on_consolidation_becomes_a_budget(disruption, reasons):
    budgets = Imported(node_pool(disruption=disruption), node_pool(name="other")).spec["disruption"]["budgets"]
    assert budgets == [{"nodes": "10%"}, {"nodes": "0", "reasons": reasons}]


def test_what_would_make_a_node_karpenters_is_left_out():
    taints = [{"key": "karpenter.sh/unregistered", "effect": "NoExecute"}, {"key": "a", "effect": "PreferNoSchedule"}]
    tags = dict.fromkeys(("karpenter.sh/nodepool", "karpenter.sh/nodeclaim", "karpenter.k8s.aws/ec2nodeclass"), "a")
    script = "#!/bin/sh\necho --node-labels=karpenter.k8s.aws/ec2nodeclass=main"
    imported = Imported(node_pool(template={"startupTaints": taints}), node_class(tags=tags, userData=script))
    assert not imported.pool.keys() & {"startupTaints", "tags", "userData"}
    assert all(imported.said(f"[{key}]") for key in (0, 1, *tags))


def test_the_kubelet_settings_that_a_pool_can_have_are_kept():
    soft = {"evictionSoft": {"memory.available": "5%"}, "evictionSoftGracePeriod": {"memory.available": "1m"}}
    imported = Imported(node_pool(), node_class(kubelet=soft | {"maxPods": 2}))
    assert imported.pool["kubelet"] == soft
    assert imported.said("kubelet.maxPods")


def test_the_disk_is_the_volume_that_pods_use():
    mappings = [
        {"deviceName": "/dev/xvda", "ebs": {"volumeSize": "4Gi"}},
        {"deviceName": "/dev/xvdb", "ebs": {"volumeSize": "500G", "iops": 9000, "encrypted": True}},
    ]
    terms = [{"alias": "bottlerocket@latest"}]
    imported = Imported(node_pool(), node_class(amiSelectorTerms=terms, blockDeviceMappings=mappings))
    assert imported.pool["diskSizeGb"] == 466
    assert all(map(imported.said, ("blockDeviceMappings[0]", "ebs.iops", "amiSelectorTerms")))
    assert not imported.said("ebs.encrypted")


def test_an_ami_is_carried_where_one_serves_the_pool():
    amis = [
        {"id": f"ami-{arch}", "requirements": [need("kubernetes.io/arch", "In", arch)]} for arch in ("amd64", "arm64")
    ]
    own = node_class(amiFamily="AL2023", amiSelectorTerms=[{"name": "ours-*"}], status=RESOLVED | {"amis": amis})
    assert Imported(node_pool(need("kubernetes.io/arch", "NotIn", "amd64")), own).pool["image"] == "ami-arm64"
    either = Imported(node_pool(), own)
    assert "image" not in either.pool
    assert "several AMIs" in either.said("amiSelectorTerms")


def test_no_node_gets_a_security_group_that_it_did_not_have():
    groups = {"securityGroups": [{"id": "sg-0000000a"}, {"id": "sg-0000000b"}], "subnets": RESOLVED["subnets"][:1]}
    pools = node_pool(), node_pool(name="payments", node_class="strict")
    imported = Imported(*pools, node_class(), node_class("strict", groups))
    assert imported.spec["cluster"]["eks"]["securityGroupIds"] == ["sg-0000000a"]
    assert "do not get sg-0000000b" in imported.said("securityGroupSelectorTerms")
    assert "EC2NodeClass/strict: spec.subnetSelectorTerms: all pools share" in imported.said("subnetSelectorTerms")


def test_names_are_valid_unique_and_no_node_pools():
    names = ["gpu", "earmark-gpu", "a.b", "a-b", "x" * 60 + "1", "x" * 60 + "2"]
    objects = [node_pool(name=name) for name in names]
    renamed = set(Imported(*objects).result.pools.values())
    assert (len(renamed), renamed & set(names)) == (len(names), set())
    kept = convert(objects, keep_names=True).pools
    assert [name for name in names if kept[name]["name"] == name] == ["gpu", "earmark-gpu", "a-b"]


def test_an_overlay_follows_its_pool():
    spec = {"requirements": [need("karpenter.sh/nodepool", "In", "batch")], "priceAdjustment": "-10%", "weight": 3}
    overlay = {"apiVersion": "karpenter.sh/v1alpha1", "kind": "NodeOverlay", "metadata": {"name": "a"}, "spec": spec}
    _, made = Imported(node_pool(), overlay).result.manifests
    assert made["apiVersion"] == "earmark.dev/v1alpha1"
    assert made["spec"] == spec | {"requirements": [need("karpenter.sh/nodepool", "In", "earmark-batch")]}


@pytest.mark.parametrize(
    "other",
    [
        node_pool(need("kubernetes.io/os", "In", "windows"), name="other"),
        node_pool(name="other", template={"nodeClassRef": {"kind": "AKSNodeClass", "name": "main"}}),
    ],
)
def test_a_node_pool_that_earmark_cannot_run_is_left_out_by_name(other):
    imported = Imported(node_pool(), other)
    assert list(imported.result.pools) == ["batch"]
    assert "NodePool/other" in imported.said("spec", "NotCarried")


def test_pools_past_a_clusters_limit_are_named():
    imported = Imported(*(node_pool(name=f"p{index:02}") for index in range(33)))
    assert len(imported.spec["nodePools"]) == 32
    assert "NodePool/p32" in imported.said("spec", "NotCarried")


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"status": {"instanceProfile": "Prod_EU_123456"}}, "Prod_EU"),
        ({"subnetSelectorTerms": [{"tags": {"kubernetes.io/cluster/green": "owned"}}]}, "green"),
        ({"subnetSelectorTerms": [], "securityGroupSelectorTerms": [], "role": "KarpenterNodeRole-red"}, "red"),
        ({"subnetSelectorTerms": [], "securityGroupSelectorTerms": []}, "my-cluster"),
    ],
)
def test_the_cluster_is_adopted_by_a_guessed_name(fields, name):
    imported = Imported(node_pool(), node_class(**fields))
    assert imported.spec["cluster"]["eks"]["name"] == name
    assert "--cluster" in imported.said("eks.name", "Guessed")


def test_the_region_comes_from_any_zone_and_flags_override_both_guesses():
    objects = node_pool(need(ZONE, "In", "us-west-2-lax-1a")), node_class(status={})
    assert Imported(*objects).spec["cluster"]["eks"]["region"] == "us-west-2"
    given = Imported(*objects, cluster="mine", region="us-east-2")
    assert given.spec["cluster"]["eks"] == {"region": "us-east-2", "name": "mine"}
    assert (given.said("eks.name"), bool(given.said("eks.region", "Caution"))) == ("", True)


def test_one_invalid_node_pool_gives_no_manifests():
    imported = Imported(node_pool(), node_pool(need(FACT + "cpu", "Greater", "4"), name="typo"))
    assert imported.result.manifests == []
    assert "saved.yaml: items[1]: NodePool/typo: spec.template.spec.requirements[0]: operator" in imported.errors


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"kind": "Nodepool"}, "did you mean NodePool?"),
        ({"kind": "\uff2eodePool"}, "did you mean NodePool?"),
        ({"apiVersion": "karpenter.k8s.aws/v1"}, "must be in the group karpenter.sh"),
        ({"metadata": {"name": "Big Nodes"}}, "metadata.name: must be"),
    ],
)
def test_a_misspelt_node_pool_is_not_skipped(change, words):
    assert words in Imported(node_pool(), node_pool(name="other") | change).errors
