"""`earmark import`."""

import json

import pytest
import yaml

from tests.driving import as_list, earmark
from tests.karpenter.objects import node_class, node_pool
from tools.generate import ROOT

EXAMPLE = ROOT / "examples/karpenter"


def test_plan_takes_the_output_as_it_is_in_either_form():
    container = {"name": "main", "resources": {"requests": {"cpu": 1}}}
    spec = {"template": {"spec": {"containers": [container]}}}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "once"}, "spec": spec}
    text, data = (earmark("import", "-f", EXAMPLE / "karpenter.yaml", "-o", form) for form in ("yaml", "json"))
    assert list(yaml.safe_load_all(text.stdout)) == json.loads(data.stdout)["items"]
    assert "spec.role" in text.stdout
    assert "spec.role" in text.stderr
    for given in (f"{text.stdout}---\n{json.dumps(job)}", data.stdout + json.dumps(job)):
        run = earmark("plan", "-o", "json", "-f", "-", "-f", EXAMPLE / "prices.yaml", input=given)
        assert [node["pool"] for node in json.loads(run.stdout)["nodes"]] == ["earmark-general"]


def test_users_text_stays_text():
    key = "a\nkind: Secret\u2028x: \x85\x1b[31m"
    labels = {"a": "y", "b": "1e3", "c": "08"}
    run = earmark("import", "-f", "-", input=as_list(node_pool(labels=labels, **{key: 1}), node_class()))
    (cluster,) = yaml.safe_load_all(run.stdout)
    assert list(cluster) == ["apiVersion", "kind", "metadata", "spec"]
    assert "a: 'y' b: '1e3' c: '08'" in " ".join(run.stdout.split())
    assert "\x1b" not in run.stdout + run.stderr


@pytest.mark.parametrize(
    ("given", "flags", "words"),
    [
        ("apiVersion: v1\nkind: List\nitems: []", [], "the input has no NodePool"),
        ("apiVersion: karpenter.sh/v1alpha5\nkind: Provisioner\nmetadata: {name: a}", [], "karpenter-convert"),
        ("kind: NodePool\nmetadata: {name: a}", [], "apiVersion"),
        ("", ["--region", "us-east-1a"], "--region"),
    ],
)
def test_bad_input_prints_no_manifest(given, flags, words):
    run = earmark("import", "-f", "-", *flags, input=given, check=False)
    assert (run.returncode, run.stdout) == (2, "")
    assert words in run.stderr


def test_the_page_shows_what_the_command_prints():
    page = (ROOT / "docs/import.md").read_text(encoding="utf-8")
    shown = page.partition("$ earmark import -f examples/karpenter/karpenter.yaml\n")[2].partition("```")[0]
    printed = earmark("import", "-f", EXAMPLE / "karpenter.yaml").stdout
    assert "nodePools" in shown
    assert [part for part in shown.split("...\n") if part not in printed] == []
