"""`earmark savings` on files."""

import json
import re

import pytest

from earmark.files.documents import Document
from earmark.files.observed_cluster import ClusterReader
from tests.driving import as_list, earmark
from tests.savings import dumps as d
from tools.generate import ROOT

EXAMPLE = ROOT / "examples/karpenter"


def test_the_example_matches_a_sum_by_hand():
    gpu, large, xlarge, xlarge_2, xlarge_4 = 10.49, 0.096, 0.192, 0.384, 0.768
    slots = 3 * gpu  # One is used and two are idle, before and after.
    current = slots + 3 * gpu + xlarge_4 + xlarge_2 + xlarge + large
    # The fine-tuning job's node and the system node stay. Postgres and one API pod need 3.55 cores, so an m6i.xlarge.
    planned = slots + gpu + 2 * xlarge + large
    report = json.loads(earmark("savings", "-f", EXAMPLE, "-o", "json").stdout)
    assert (report["currentHourlyCost"], report["plannedHourlyCost"]) == pytest.approx((current, planned))
    assert (current, planned) == pytest.approx((64.38, 42.44))
    assert [step["hourlySaving"] for step in report["steps"]] == pytest.approx([xlarge_2, 2 * gpu, xlarge_4 - xlarge])
    assert [new["zone"] for new in report["steps"][2]["newNodes"]] == ["us-east-1b"]  # Where the volume is.
    assert [entry["reason"] for entry in report["kept"]] == ["NotInAPool", "DoNotDisrupt"]
    assert report["unread"] == []


def test_the_manual_shows_what_it_prints():
    page = (ROOT / "docs/savings.md").read_text(encoding="utf-8")
    (shown,) = re.findall(r"```console\n\$ earmark savings -f examples/karpenter\n(.*?)```", page, re.DOTALL)
    assert earmark("savings", "-f", EXAMPLE).stdout == shown
    without_input, help_text = earmark("savings", check=False), earmark("savings", "--help").stdout
    commands = [line for line in without_input.stderr.splitlines() if " > " in line]
    assert (without_input.returncode, len(commands)) == (2, 7)
    assert [command for command in commands if command not in page or command not in help_text] == []


def test_import_reads_the_same_folder():
    imported = json.loads(earmark("import", "-f", EXAMPLE, "-o", "json").stdout)
    assert list(imported["pools"]) == ["general", "gpu"]
    assert sum(entry["kind"] == "file" for entry in imported["unread"]) == 2


def test_a_file_that_cannot_be_read_gives_no_figure(tmp_path):
    (tmp_path / "pods.json").write_text(as_list(d.node("a", 1))[:-40])
    run = earmark("savings", "-f", EXAMPLE, "-f", tmp_path, "-o", "json", check=False)
    assert (run.returncode, json.loads(run.stdout)["plannedHourlyCost"]) == (2, None)
    assert "pods.json" in run.stderr


@pytest.mark.parametrize("change", [{"kind": "POD"}, {"apiVersion": "core/v1"}, {"metadata": {}}])
def test_a_pod_is_never_skipped(change):
    reader = ClusterReader([Document("saved.json", d.pod("web-1", "a") | change)])
    (error,) = reader.errors
    assert error.startswith("saved.json: ")


def test_without_nodes():
    run = earmark("savings", "-f", EXAMPLE / "karpenter.yaml", check=False)
    assert (run.returncode, run.stdout) == (2, "")
    assert "no Node" in run.stderr


def test_prices_from_flags_and_names_that_stay_text():
    nodes = as_list(d.node("a\x1b[2J"), d.node("b", 1, of="z9.huge"))
    printed = earmark("savings", "-f", "-", "--price", "m5.2xlarge=2", input=nodes).stdout
    assert printed.startswith("You pay        $2.00 an hour, $1,460 a month\nYou would pay  $0.00 an hour")
    assert "leave out 1 node of unknown price" in printed
    assert "a\\x1b[2J" in printed
    assert earmark("savings", "-f", "-", input=nodes).stdout.startswith("You pay        an unknown amount\n")
