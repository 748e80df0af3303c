"""What a pod takes of its node, where its own spec does not say it plainly."""

import orjson
import pytest

from earmark.planner.demand.cluster_pods import daemon_of, pod_of, slimmed
from earmark.planner.demand.daemons import daemon_record
from earmark.planner.demand.pod_needs import needs_of_record
from tests import builders as b
from tests.planner.planning import Planned
from tests.referenced import claim_template, daemon_set, limit_range, with_claim, with_metadata

POOL = b.sized("small", 4, 16, 0.2), b.cluster("east", b.choosing())
GPU_POOL = (
    b.machine("two", 2, price=2),
    b.machine("eight", 8, price=7),
    b.cluster("east", b.pool("two"), b.pool("eight")),
)
TOLERANT = {"tolerations": [{"operator": "Exists"}]}
INFEASIBLE = {"conditions": [{"type": "PodResizePending", "status": "True", "reason": "Infeasible"}]}
DEFERRED = {"conditions": [{"type": "PodResizePending", "status": "True", "reason": "Deferred"}]}


def container(name="main", **resources):
    return {"name": name, "resources": {field: {"cpu": cpu} for field, cpu in resources.items()}}


def digest(pod, *documents):
    referenced = {(found["kind"], "team", found["metadata"]["name"]): found for found in documents}
    return pod_of(pod, referenced, what_if=True)


def millicores(pod, *documents):
    return dict(digest(pod, *documents).needs.shape.resources).get("cpu", 0)


@pytest.mark.parametrize(
    ("limit", "spec", "expected"),
    [
        ({"defaultRequest": {"cpu": "300m"}, "default": {"cpu": 2}}, {}, 300),
        ({"default": {"cpu": 2}, "max": {"cpu": 3}}, {}, 2000),
        ({"max": {"cpu": 3}, "min": {"cpu": 1}}, {}, 3000),
        ({"min": {"cpu": 1}}, {}, 1000),
        ({"type": "Pod", "max": {"cpu": 3}}, {}, 0),
        ({"default": {"cpu": 2}}, {"containers": [container(requests=0), container("other")]}, 2000),
        ({"default": {"cpu": 2}}, {"containers": [container(limits=1)]}, 1000),
        ({"default": {"cpu": 2}}, {"containers": [container(requests=1)], "initContainers": [container("init")]}, 2000),
    ],
)
def test_a_limit_range_fills_what_a_container_leaves_out(limit, spec, expected):
    assert millicores(b.pod(**{"containers": [container()]} | spec), limit_range(**limit)) == expected


def test_a_pod_that_was_admitted_is_given_no_default():
    pod = with_metadata(b.pod(containers=[container()]), uid="1")
    assert millicores(pod, limit_range(default={"cpu": 2})) == 0


def test_a_daemon_set_is_charged_its_namespaces_default():
    agent, default = daemon_set(namespace="agents"), {"default": {"memory": "10Gi"}}
    pods = b.pods(2, memory="5Gi")
    assert len(Planned(POOL, pods, agent, limit_range("agents", **default)).nodes) == 2
    assert len(Planned(POOL, pods, agent, limit_range("others", **default)).nodes) == 1


def test_a_malformed_limit_range_is_named():
    (error,) = Planned(POOL, b.pod(), limit_range(default={"cpu": "lots"})).errors
    assert "LimitRange defaults: spec.limits[0].default.cpu" in error


def test_a_daemon_sets_record_keeps_its_labels_ports_claims_and_defaults():
    agent = daemon_set(containers=[{"name": "main", "ports": [{"hostPort": 9100}]}], **with_claim())
    referenced = {
        ("ResourceClaimTemplate", "team", "gpu"): claim_template(count=2),
        ("LimitRange", "team", "defaults"): limit_range(default={"cpu": 1}),
    }
    needs = daemon_of(agent, referenced)
    assert needs_of_record(orjson.loads(daemon_record(needs))) is needs
    assert needs.labels.keys() >= {"app", "hostPort/TCP/9100"}
    assert (needs.shape.requests[0].devices, needs.shape.resources) == (2, (("cpu", 1000),))


def held(name="main", allocated=None, actual=None):
    status = {"name": name} | ({"allocatedResources": {"cpu": allocated}} if allocated else {})
    return status | ({"resources": {"requests": {"cpu": actual}}} if actual else {})


SIDECAR = {"initContainers": [container("proxy", requests=1) | {"restartPolicy": "Always"}]}
POD_LEVEL = {"resources": {"requests": {"cpu": 3}}}


@pytest.mark.parametrize(
    ("spec", "status", "expected"),
    [
        ({}, {"containerStatuses": [held(allocated=2, actual=5)]}, 5000),
        ({}, {"containerStatuses": [held(allocated=4, actual=3)]}, 4000),
        ({}, {"containerStatuses": [held(allocated=1, actual=1)]} | DEFERRED, 2000),
        ({}, {"containerStatuses": [held(allocated=1, actual=1)]} | INFEASIBLE, 1000),
        ({}, {"containerStatuses": [held(allocated=1)], "resize": "Infeasible"}, 1000),
        ({}, {"containerStatuses": [held("another", allocated=9)]}, 2000),
        (SIDECAR, {"initContainerStatuses": [held("proxy", actual=2)]}, 4000),
        (
            {"initContainers": [container("init", requests=1)]},
            {"initContainerStatuses": [held("init", actual=9)]},
            2000,
        ),
        (POD_LEVEL, {"allocatedResources": {"cpu": 3}, "resources": {"requests": {"cpu": 6}}}, 6000),
        (POD_LEVEL | {"overhead": {"cpu": 1}}, {"allocatedResources": {"cpu": 4}}, 4000),
        (POD_LEVEL, {"allocatedResources": {"cpu": "2500m"}} | INFEASIBLE, 2500),
    ],
)
@pytest.mark.parametrize("as_cached", [dict, slimmed])
def test_a_pod_that_is_resized_counts_as_the_scheduler_counts_it(spec, status, expected, as_cached):
    pod = b.pod(containers=[container(requests=2)], nodeName="node", **spec) | {"status": status}
    assert millicores(as_cached(pod)) == expected


def test_a_pod_at_rest_shares_its_digest_and_caches_no_container_status():
    pod = b.pod(containers=[container(requests=2)]) | {"status": {"phase": "Pending"}}
    running = pod | {"status": {"phase": "Running", "containerStatuses": [held(allocated=2, actual=2)]}}
    assert digest(running).needs is digest(pod).needs
    assert slimmed(running)["status"] == {"phase": "Running"}


def test_a_number_beyond_64_bits_is_only_too_large():
    assert "short" in Planned(POOL, b.pod(memory=2**70)).reasons["pod"]


def test_a_malformed_status_is_named():
    (error,) = Planned(POOL, b.pod() | {"status": {"containerStatuses": [held(allocated="lots")]}}).errors
    assert "allocatedResources.cpu" in error


@pytest.mark.parametrize("version", ["v1alpha3", "v1beta1", "v1beta2", "v1"])
def test_every_version_of_a_claim_means_the_same(version):
    assert Planned(GPU_POOL, claim_template(version=version, count=3), b.pod(**with_claim(), **TOLERANT)).types == {
        "eight": 1
    }


def test_a_claim_that_its_driver_allocates_is_unsupported():
    template = claim_template(version="v1alpha2") | {"spec": {"spec": {"resourceClassName": "gpu"}}}
    pod = b.pod(resourceClaims=[{"name": "gpu", "source": {"resourceClaimTemplateName": "gpu"}}])
    assert "Unsupported" in Planned(GPU_POOL, template, pod).reasons["pod"]


@pytest.mark.parametrize(
    ("request_fields", "types"),
    [
        ({"allocationMode": "All"}, {"two": 1}),
        ({"version": "v1beta1", "count": 2}, {"two": 1}),
        ({"count": 3}, {"eight": 1}),
    ],
)
def test_admin_access_needs_the_devices_and_takes_none(request_fields, types):
    monitor = (
        claim_template("watch", adminAccess=True, **request_fields),
        b.pod("watch", **with_claim("watch"), **TOLERANT),
    )
    planned = Planned(GPU_POOL, monitor, claim_template(), b.pods(2, **with_claim(), **TOLERANT))
    assert (planned.types, planned.unplaced) == (types, {})


def test_a_running_pod_holds_its_devices_after_its_template_has_gone():
    claim = claim_template("made", count=2)
    claim |= {"kind": "ResourceClaim", "spec": claim["spec"]["spec"]}
    pod = with_metadata(b.pod(nodeName="node", **with_claim()), ownerReferences=[{"kind": "Job"}])
    pod |= {"status": {"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": "made"}]}}
    running = digest(slimmed(pod), claim)
    assert (running.needs.shape.requests[0].devices, running.is_evictable) == (2, False)


def listening(name, *ports, field="containers"):
    containers = [{"name": "listener", "ports": [{"hostPort": 53} | port for port in ports]}]
    return b.pod(name, **{field: containers})


@pytest.mark.parametrize(
    ("first", "second", "nodes"),
    [
        ([{"hostIP": "127.0.0.1"}], [{"hostIP": "127.0.0.2"}], 1),
        ([{"hostIP": "127.0.0.1"}], [{"hostIP": "127.0.0.1"}], 2),
        ([{"hostIP": "127.0.0.1"}], [{}], 2),
        ([{"hostIP": "0.0.0.0"}], [{"hostIP": "127.0.0.2"}], 2),
        ([{"hostIP": "127.0.0.1"}, {"hostIP": "127.0.0.2"}], [{"hostIP": "127.0.0.2"}], 2),
        ([{"protocol": "UDP"}], [{}], 1),
    ],
)
def test_host_ports_clash_on_the_same_address(first, second, nodes):
    assert len(Planned(POOL, listening("first", *first), listening("second", *second)).nodes) == nodes


def test_an_init_containers_port_is_not_held():
    assert len(Planned(POOL, listening("first", {}), listening("second", {}, field="initContainers")).nodes) == 1
