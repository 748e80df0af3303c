"""The Python API gives what the commands give, as plain data, and fails only in the documented ways."""

import copy
import json
import re
import sys
from datetime import UTC, datetime

import pytest
import yaml

from earmark import sdk
from tests import builders as b
from tests.audit.accounts import aws, odcr
from tests.driving import earmark
from tools.generate import ROOT

FLEET, ACCOUNT = ROOT / "examples/fleet", ROOT / "examples/audit"
AT = b.stamp()


def command(*args):
    return json.loads(earmark(*args, "-o", "json", check=False).stdout)


def untimed(plan):
    return plan | {"solveSeconds": 0}


def small_fleet(**reservation):
    return [*b.machine(), b.cluster("east", b.reserved_first()), b.reservation(**reservation), b.deployment()]


def test_the_documented_example_prints_what_the_page_says(monkeypatch, capfd):
    page = (ROOT / "docs/python-api.md").read_text(encoding="utf-8")
    program, output = re.search(r"```python\n(.*?)```.*?```text\n(.*?)```", page, re.DOTALL).groups()
    monkeypatch.chdir(ROOT)
    exec(program, {})
    assert capfd.readouterr() == (output, "")


def test_a_plan_is_the_commands():
    assert untimed(sdk.plan(FLEET, at=AT)) == untimed(command("plan", "-f", FLEET, "--at", AT))


def test_an_audit_is_the_commands():
    flags = "--at", AT, "--price", "p5.48xlarge=100", "--ending-within", 30
    audit = sdk.audit(str(ACCOUNT), at=AT, prices={"p5.48xlarge": 100}, ending_within=30)
    assert audit == command("audit", "-f", ACCOUNT, *flags)
    assert audit["findings"][0]["hourlyCost"] == 100


def test_the_time_and_the_drain_lead_decide_whether_a_block_is_used():
    fleet = small_fleet(block=True, endTime=b.stamp(hours=5))

    def capacity_type(**options):
        (node,) = sdk.plan(fleet, **options)["nodes"]
        return node["capacityType"]

    assert capacity_type(at=b.NOW) == "reserved"
    assert capacity_type(at=b.NOW, drain_lead=300) == "on-demand"
    assert capacity_type(at=b.stamp(hours=6)) == "on-demand"


def test_parsed_documents_plan_as_their_files_do_and_are_not_changed():
    documents = [document for path in sorted(FLEET.iterdir()) for document in yaml.safe_load_all(path.read_bytes())]
    before = copy.deepcopy(documents)
    expected = untimed(sdk.plan(FLEET, at=AT))
    assert untimed(sdk.plan(*documents, None, at=AT)) == expected
    assert untimed(sdk.plan(sdk.load(FLEET), at=AT)) == expected
    assert documents == before == sdk.load(documents)


def test_a_parsed_document_may_hold_nulls_and_datetimes():
    plan = sdk.plan(small_fleet(endTime=datetime(2099, 1, 1, tzinfo=UTC), tags=None), at=AT)
    assert (plan["errors"], plan["reservations"][0]["endTime"][:10]) == ([], "2099-01-01")


def test_load_unpacks_lists_and_shares_nothing_between_objects(tmp_path):
    first = b.deployment("first")
    second = first | {"metadata": {"name": "second"}}
    (path := tmp_path / "list.yaml").write_text(yaml.safe_dump({"kind": "List", "items": [first, second]}))
    loaded = sdk.load(path)
    loaded[0]["spec"]["replicas"] = 9
    assert loaded[1] == second


def test_load_raises_every_problem_and_plan_lists_them(tmp_path):
    sources = small_fleet(), b.deployment("bad", replicas=-1), tmp_path / "absent.yaml"
    with pytest.raises(sdk.BadInputError) as raised:
        sdk.load(*sources)
    plan = sdk.plan(*sources)
    invalid, absent = plan["errors"]
    assert str(raised.value).splitlines() == [invalid, absent]
    assert invalid.startswith("<argument 2>: ModelDeployment team/bad: spec.replicas")
    assert "absent.yaml: No such file" in absent
    assert len(plan["replicas"]) == 1


@pytest.mark.parametrize("path", ["a" * 5000, "a\0b"], ids=["too long", "with a null"])
def test_an_impossible_path_is_bad_input(path):
    with pytest.raises(sdk.BadInputError):
        sdk.load(path)


@pytest.mark.parametrize(
    ("function", "sources", "options", "words"),
    [
        (sdk.plan, [], {}, "at least one"),
        (sdk.plan, [[FLEET]], {}, "<argument 1>: not a path or a document"),
        (sdk.plan, [FLEET], {"at": "soon"}, "at: 'soon'"),
        (sdk.plan, [FLEET], {"drain_lead": -1}, "drain_lead"),
        (sdk.plan, [FLEET], {"min_saving": float("nan")}, "min_saving"),
        (sdk.audit, [], {}, "at least one"),
        (sdk.audit, [object()], {}, "<argument 1>: not a path or a document"),
        (sdk.audit, [ACCOUNT], {"ending_within": "7"}, "ending_within"),
        (sdk.audit, [ACCOUNT], {"prices": {"p5.48xlarge": -1}}, "p5.48xlarge"),
        (sdk.audit, [ACCOUNT], {"prices": ["p5.48xlarge=1"]}, "prices"),
    ],
)
def test_a_wrong_argument_is_named(function, sources, options, words):
    with pytest.raises(sdk.BadInputError, match=words):
        function(*sources, **options)


@pytest.mark.parametrize(
    ("regions", "error", "words"),
    [(["us-east-1"], sdk.EarmarkError, "driver needs"), ("us-east-1", sdk.BadInputError, "not a list of names")],
)
def test_without_a_clouds_sdk_only_documented_errors_are_raised(monkeypatch, regions, error, words):
    monkeypatch.setitem(sys.modules, "earmark.clouds.aws.driver", None)
    with pytest.raises(error, match=words) as raised:
        sdk.audit(regions=regions)
    assert raised.type is error


def test_an_audit_of_parsed_lists():
    audit = sdk.audit(*aws([odcr()], []), prices={"p5.48xlarge": 1})
    assert (audit["errors"], audit["monthlyCost"]) == ([], 730)
