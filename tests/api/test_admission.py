"""The API server enforces each rule itself, and files are checked by the same rules."""

import copy
import json

import pytest
import yaml

from earmark.api.kinds import KINDS, InvalidError, parse
from tests import builders as b
from tests.driving import as_list, eventually

pytestmark = pytest.mark.fleet

MEMBER = "spec.template.spec.engines[0].members[0]"
GKE = {"zone": "us-central1-a", "name": "mine"}
BLOCK = {"capacityReservationId": "cr-01"}
PICKER = {"template": {"spec": {"containers": [{"name": "epp", "image": "epp"}]}}}


def with_members(*members, **spec):
    return b.deployment(engines=[{"name": "main", "members": list(members)}], spec=spec)


def with_containers(*containers):
    return with_members(b.member(template={"spec": {"containers": [{"image": "x"} | each for each in containers]}}))


def changed(document, path, value):
    document = holder = copy.deepcopy(document)
    *parents, last = [int(each) if each.isdigit() else each for each in path.split(".")]
    for each in parents:
        holder = holder.setdefault(each, {}) if isinstance(holder, dict) else holder[each]
    if value is None:
        del holder[last]
    else:
        holder[last] = value
    return document


def port(number, name=None):
    return {"containerPort": number} | ({"name": name} if name else {})


REFUSED = {
    "negative weight": (changed(b.service(), "spec.endpoints.0.weight", -1), "spec.endpoints[0].weight"),
    "path outside /v1": (b.service(paths=["/v1/../sleep"]), "spec.paths[0]"),
    "alias with a space": (b.gateway(aliases={"gpt 4": "team/model"}), "spec.aliases"),
    "alias of an alias": (b.gateway(aliases={"gpt-4": "other"}), "spec.aliases.gpt-4"),
    "policy without callers": (b.caller_policy(name="none"), "spec.callers"),
    "policy that names an alias": (b.caller_policy("alice", models=["gpt-4"]), "spec.models"),
    "pattern with two stars": (b.caller_policy("alice", models=["*/*-x"]), "spec.models[0]"),
    "no requests a minute": (b.caller_policy("alice", requestsPerMinute=0), "spec.requestsPerMinute"),
    "expiry without a time": (b.caller_policy("alice", expiresAt="2027-06-01"), "spec.expiresAt"),
    "empty member template": (with_members(b.member(template={})), f"{MEMBER}.template.spec"),
    "no engine container": (with_containers({"name": "other"}), f"{MEMBER}.template.spec.containers"),
    "lone leader": (with_members(b.member(role="Leader")), "engines[0].members"),
    "two standalones": (with_members(b.member(), b.member()), "engines[0].members"),
    "worker block on a standalone": (with_members(b.member(worker={"nodes": 2})), f"{MEMBER}.worker"),
    "no node selector": (with_members(b.member(gpus=0)), "engines[0].members"),
    "too many replicas": (b.deployment(replicas=1001), "spec.replicas"),
    "a minimum above the maximum": (b.autoscaled(least=3, most=2), "spec.autoscaling.minReplicas"),
    "no target": (b.autoscaled(target=0), "spec.autoscaling.targetConcurrency"),
    "a delay with no unit": (b.autoscaled(autoscaling={"scaleDownAfter": "300"}), "spec.autoscaling.scaleDownAfter"),
    "negative replicas": (b.deployment(replicas=-1), "spec.replicas"),
    "unknown field": (changed(b.deployment(), "spec.replica", 1), "spec.replica"),
    "phase without PrefillDecode": (b.deployment(engines=[b.engine() | {"phase": "Decode"}]), "spec.engines"),
    "PrefillDecode with one engine": (b.deployment(spec={"serving": {"mode": "PrefillDecode"}}), "spec.engines"),
    "router without picker": (b.deployment(spec={"serving": {"router": "EndpointPicker"}}), "spec.serving"),
    "picker without router": (b.deployment(spec={"serving": {"endpointPicker": PICKER}}), "spec.serving"),
    "Equal without key": (b.deployment(spec={"tolerations": [{"value": "x"}]}), "tolerations[0].key"),
    "Exists with value": (b.deployment(spec={"tolerations": [{"operator": "Exists", "value": "x"}]}), "[0].value"),
    "reserved label": (changed(b.deployment(), "spec.template.metadata.labels", {"modelplane.ai/x": "y"}), "labels"),
    "bad label key": (changed(b.deployment(), "spec.template.metadata.labels", {"a b": "y"}), "labels"),
    "bad label value": (changed(b.deployment(), "spec.template.metadata.labels", {"a": "y z"}), "labels"),
    "bad annotation key for a Service": (b.gateway(proxy={"serviceAnnotations": {"a b": "y"}}), "serviceAnnotations"),
    "bad quantity": (b.deployment(resources={"cpu": "lots"}), "requests.cpu"),
    "two containers on 8000": (
        with_containers({"name": "engine", "ports": [port(8000)]}, {"name": "proxy", "ports": [port(8000)]}),
        "spec.engines",
    ),
    "sidecar on 8000 without http": (
        with_containers({"name": "engine"}, {"name": "p", "ports": [port(8000)]}),
        "spec.engines",
    ),
    "http off 8000 without sidecar": (
        with_containers({"name": "engine", "ports": [port(8001, "http")]}),
        "spec.engines",
    ),
    "8000 under another name": (with_containers({"name": "engine", "ports": [port(8000, "api")]}), "spec.engines"),
    "duplicate engine": (b.deployment(engines=[b.engine(), b.engine()]), "spec.engines"),
    "unknown capacity policy": (b.deployment(capacity="Cheap"), "placement.capacity"),
    "name too long for a label": (b.deployment("m" * 64), "metadata.name"),
    "replica without a pod spec": (
        b.manifest(
            "ModelReplica",
            "r",
            {"clusterName": "c", "engines": [{"name": "e", "members": [{"nodePoolName": "p", "template": {}}]}]},
            "team",
        ),
        "spec.engines[0].members[0].template.spec",
    ),
    "reservation without its block": (changed(b.reservation(count=None), "spec.eks", None), "spec.eks"),
    "reservation with both blocks": (changed(b.reservation(count=None), "spec.gke", GKE), "spec.gke"),
    "bad reservation id": (changed(b.reservation(count=None), "spec.eks.id", "CR-1"), "spec.eks.id"),
    "reservationRef on Existing": (b.cluster("c", b.strict("r"), source="Existing"), "spec.nodePools"),
    "capacityBlock on GKE": (b.cluster("c", b.pool(capacityBlock=BLOCK), source="GKE"), "spec.nodePools"),
    "capacityBlock beside ref": (b.cluster("c", b.strict("r", capacityBlock=BLOCK)), "nodePools[0].capacityBlock"),
    "strict pool that falls back": (
        b.cluster("c", b.strict("r", capacityTypes=["reserved", "spot"])),
        "[0].capacityTypes",
    ),
    "empty selector term": (b.cluster("c", b.reserved_first(terms=[{}])), "reservationSelectorTerms[0]"),
    "minimum above maximum": (b.cluster("c", b.pool(most=1, minNodeCount=2)), "nodePools[0].minNodeCount"),
    "reserved node label": (b.cluster("c", b.pool(labels={"node-role.kubernetes.io/x": "y"})), "nodePools[0].labels"),
    "33 pools": (b.cluster("c", *(b.pool(f"p{n}") for n in range(33))), "spec.nodePools"),
    "source without its block": (changed(b.cluster(), "spec.cluster.source", "GKE"), "spec.cluster.gke"),
    "DRA device without a class": (
        changed(b.inference_class(), "spec.devices.0.deviceClassName", None),
        "deviceClassName",
    ),
    "GPU without accelerator": (changed(b.inference_class(), "spec.provisioning.eks.accelerator", None), "accelerator"),
    "two attribute types": (
        changed(b.inference_class(), "spec.devices.0.attributes", {"a": {"int": 1, "bool": True}}),
        "spec.devices[0].attributes",
    ),
    "price as a number": (changed(b.instance_type(), "spec.price", 1.5), "spec.price"),
    "bad duration": (b.service(timeouts={"idle": "soon"}), "spec.timeouts.idle"),
    "auth without keys": (b.gateway(auth={"method": "APIKey"}), "spec.auth.apiKey"),
    "origin with a path": (b.manifest("ModelEndpoint", "e", {"origin": "https://a.example/v1"}, "team"), "spec.origin"),
}

ADMITTED = {
    "weight 0": changed(b.service(), "spec.endpoints.0.weight", 0),
    "aliases": b.gateway(aliases={"meta-llama/Llama-3.1-8B:latest": "team/model"}),
    "large budget": b.caller_policy(
        "a.B_c", name="large", models=["*"], monthlyTokens=10**12, expiresAt="2027-06-01T00:00:00+02:00"
    ),
    "worker without a block": with_members(b.member(role="Leader"), b.member(role="Worker")),
    "PrefillDecode without router": b.deployment(
        engines=[b.engine("p") | {"phase": "Prefill"}, b.engine("d") | {"phase": "Decode"}],
        spec={"serving": {"mode": "PrefillDecode"}},
    ),
    "serving port and probe": with_containers({"name": "engine", "readinessProbe": {"tcpSocket": {"port": 8000}}}),
    "1000 replicas": b.deployment(replicas=1000, spec={"serving": {"port": 9000}}),
    "32 pools": b.cluster("c", *(b.pool(f"p{n}") for n in range(32))),
    "unnamed service entry": b.service(),
}

STORED_THEN_REFUSED = {
    "reservation id": (b.reservation("fixed", None), "spec.eks.id", "cr-ff", "immutable"),
    "changed ref": (
        b.cluster("a", b.strict("r"), stack="Dynamo"),
        "spec.nodePools.0.reservationRef.name",
        "s",
        "cannot be",
    ),
    "removed ref": (
        b.cluster("b", b.strict("r"), stack="Dynamo"),
        "spec.nodePools.0.reservationRef",
        None,
        "cannot be",
    ),
    "stack": (b.cluster("c", stack="Dynamo"), "spec.stack", "Standard", "immutable"),
    "gateway's cluster": (b.gateway("fixed"), "spec.clusterName", "other", "immutable"),
}


@pytest.fixture(scope="module", autouse=True)
def namespaces(fleet):
    fleet.apply(*map(b.namespace, ("team", "ml-team", "anthropic")))


def dry_run(fleet, document):
    return fleet.kubectl(
        "apply", "--dry-run=server", "--validate=strict", "-f", "-", input=json.dumps(document), check=False
    )


def offline(document):
    return parse(next(kind for kind in KINDS if kind.__name__ == document["kind"]), document)


@pytest.mark.parametrize(("document", "path"), REFUSED.values(), ids=REFUSED)
def test_refused_with_its_field_path(fleet, document, path):
    run = dry_run(fleet, document)
    assert run.returncode
    assert path in run.stderr
    with pytest.raises(InvalidError) as refusal:
        offline(document)
    assert path in str(refusal.value)


@pytest.mark.parametrize("document", ADMITTED.values(), ids=ADMITTED)
def test_admitted(fleet, document):
    assert dry_run(fleet, document).stderr == ""
    assert offline(document).name == document["metadata"]["name"]


@pytest.mark.parametrize(("stored", "path", "value", "words"), STORED_THEN_REFUSED.values(), ids=STORED_THEN_REFUSED)
def test_change_refused(fleet, stored, path, value, words):
    fleet.apply(stored)
    assert words in dry_run(fleet, changed(stored, path, value)).stderr


def test_a_reservation_can_be_added_to_a_pool(fleet):
    fleet.apply(b.cluster("grows", b.pool(), stack="Dynamo"))
    assert dry_run(fleet, b.cluster("grows", b.strict("r"), stack="Dynamo")).returncode == 0


def test_capacity_block_works_with_a_warning(fleet):
    older = b.cluster("older", b.pool(capacityBlock=BLOCK))
    eventually(lambda: "capacityBlock is an older spelling" in dry_run(fleet, older).stderr)
    assert dry_run(fleet, older).returncode == 0


def test_scale_obeys_the_limits(fleet):
    fleet.apply(b.deployment("scaled"))
    fleet.run("kubectl", "-n", "team", "scale", "md/scaled", "--replicas=7")
    assert fleet.kubectl("-n", "team", "scale", "md/scaled", "--replicas=1001", check=False).returncode
    heading, row = fleet.kubectl("-n", "team", "get", "md/scaled").stdout.splitlines()
    assert (heading.split()[:2], row.split()[:2]) == (["NAME", "DESIRED"], ["scaled", "7"])


def test_the_autoscalers_count_is_shown_and_survives_another_apply(fleet):
    fleet.apply(b.autoscaled("follows"))
    decided = '{"status": {"autoscaling": {"replicas": 4}}}'
    fleet.run("kubectl", "-n", "team", "patch", "md/follows", "--subresource=status", "--type=merge", "-p", decided)
    fleet.apply(b.autoscaled("follows"))
    assert fleet.kubectl("-n", "team", "get", "md/follows").stdout.splitlines()[1].split()[:2] == ["follows", "4"]


def test_an_hpa_can_read_the_scale_of_a_manifest_without_replicas(fleet):
    unstated = b.deployment("unstated")
    del unstated["spec"]["replicas"]
    fleet.apply(unstated)
    scale = fleet.kubectl("-n", "team", "get", "md/unstated", "--subresource=scale", "-o=jsonpath={.spec.replicas}")
    assert scale.stdout == "1"


def test_printed_crds_are_the_installed_ones(fleet):
    printed = list(yaml.safe_load_all(fleet.run("crds").stdout))
    assert len(printed) == len(KINDS)
    assert fleet.kubectl("diff", "--server-side", "-f", "-", input=as_list(printed)).stdout == ""


def test_modelplane_manifests_apply_unchanged(fleet, sample_manifests):
    for path in sample_manifests:
        assert "dry run" in fleet.kubectl("apply", "--dry-run=server", "--validate=strict", "-f", path).stdout
    assert fleet.run("plan", *(f"-f{path}" for path in sample_manifests)).returncode == 0
