"""`earmark plan` and `earmark explain` on files."""

import json

import pytest
import yaml

from tests import builders as b
from tests.driving import as_list, earmark

FLEET = [*b.machine(price=2), b.cluster("east", b.reserved_first()), b.reservation(), b.deployment(replicas=3)]


def plan(*args, **options):
    run = earmark("plan", "-o", "json", "--at", b.stamp(), *args, check=False, **options)
    return run, json.loads(run.stdout)


def test_the_default_view_shows_places_reservations_cost_and_what_does_not_fit():
    text = earmark("plan", "-f", "-", input=as_list(FLEET, b.deployment("huge", gpus=8))).stdout
    for words in ("team/model", "2 of 2", "Does not fit: team/huge", "7 short", "$2.00 an hour, $1,460 a month"):
        assert words in text


def test_json_has_the_documented_shape():
    run, data = plan("-f", "-", input=as_list(FLEET))
    assert (run.returncode, data["addedHourlyCost"], data["pods"], data["unplaced"]) == (0, 2, [], [])
    assert {"name", "cluster", "pool", "instanceType", "zone", "capacityType", "reservation"} <= data["nodes"][0].keys()
    assert {pod["node"] for each in data["replicas"] for pod in each["pods"]} == {n["name"] for n in data["nodes"]}


def test_folders_files_and_stdin_add_up(tmp_path):
    (tmp_path / "platform/.hidden").mkdir(parents=True)
    (tmp_path / "platform/.hidden/broken.yaml").write_text("{")
    (tmp_path / "platform/notes.txt").write_text("{")
    (tmp_path / "platform/machines.yml").write_text(yaml.safe_dump_all([*FLEET[:3], b.namespace("unrelated")]))
    (tmp_path / "bought.json").write_text(json.dumps(FLEET[3]))
    run, data = plan("-f", tmp_path / "platform", "-f", tmp_path / "bought.json", "-f", "-", input=as_list(FLEET[4]))
    assert (run.returncode, data["addedHourlyCost"], len(data["replicas"])) == (0, 2, 3)


def test_an_invalid_document_is_named_and_the_rest_is_planned(tmp_path):
    (path := tmp_path / "fleet.yaml").write_text(yaml.safe_dump_all([b.deployment("bad", replicas=-1), *FLEET]))
    run, data = plan("-f", path)
    assert (run.returncode, len(data["replicas"])) == (2, 3)
    assert f"{path}:1: ModelDeployment team/bad: spec.replicas" in run.stderr


def test_a_plan_fed_back_changes_nothing():
    state = earmark("plan", "-o", "manifests", "-f", "-", input=as_list(FLEET)).stdout
    _, data = plan("-f", "-", input=f"{yaml.safe_dump_all(FLEET)}---\n{state}")
    assert ([each["new"] for each in data["replicas"]], data["removed"]) == ([False] * 3, [])


def test_karpenter_instance_types_are_read_as_ours():
    theirs = b.instance_type(price=7) | {"apiVersion": "karpenter.sh/v1alpha1"}
    assert plan("-f", "-", input=as_list(FLEET[0], theirs, FLEET[2:]))[1]["addedHourlyCost"] == 7


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["plan"], "-f FILE"),
        (["plan", "-f", "absent.yaml"], "absent.yaml: No such file"),
        (["plan", "-f", "-", "--at", "noon"], "--at: 'noon'"),
        (["explain", "model", "-f", "-"], "not KIND/NAME"),
        (["explain", "md/modle", "-f", "-"], "did you mean model?"),
    ],
)
def test_bad_arguments_exit_2(args, words):
    run = earmark(*args, input=as_list(FLEET), check=False)
    assert (run.returncode, words in run.stderr) == (2, True), run.stderr


def test_explain_names_each_reservation_that_looks_as_if_it_would_fit():
    others = b.reservation("theirs", namespaces=["other"]), b.reservation("later", state="Scheduled")
    text = earmark("explain", "deployment/model", "-f", "-", input=as_list(FLEET, others)).stdout
    for words in ("not on bought: reservation full", "not on theirs: no access", "not on later:"):
        assert words in text


@pytest.mark.parametrize("target", ["reservation/bought", "cluster/east", "ModelDeployment/team/model"])
def test_explain_as_json(target):
    data = json.loads(earmark("explain", target, "-o", "json", "-f", "-", input=as_list(FLEET)).stdout)
    assert (data["name"], bool(data["summary"])) == (target.rpartition("/")[2], True)
