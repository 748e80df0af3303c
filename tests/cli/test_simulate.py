"""`earmark simulate`, and the same from Python."""

import json

import pytest

from earmark import sdk
from tests import builders as b
from tests.driving import as_list, earmark

RENTED = [b.machine(price=6), b.cluster("east", b.pool(most=4))]
RESERVED = [b.machine(price=6), b.cluster("east", b.reserved_first())]


def rows(load, name="team/model"):
    return [{"time": b.stamp(minutes=at), "deployment": name, "concurrency": its} for at, its in load.items()]


def simulated(documents, load, **options):
    return sdk.simulate(list(b.flattened(documents)), demand=rows(load), **options)


def each_minute(report, field="ready"):
    return [minute[field]["team/model"] for minute in report["minutes"]]


@pytest.fixture
def run(tmp_path):
    def run(documents, load, *flags, **options):
        (manifests := tmp_path / "fleet.json").write_text(as_list(documents))
        lines = ["time,deployment,concurrency", *(",".join(map(str, row.values())) for row in rows(load))]
        return earmark("simulate", "-f", manifests, "--demand", "-", *flags, input="\n".join(lines), **options)

    return run


def test_the_command_prints_every_minute_and_python_returns_the_same(run):
    fleet, load = [RENTED, b.autoscaled()], {0: 16, 10: 48, 40: 48}
    report = json.loads(run(fleet, load, "--policy", "hpa", "--capacity", "20", "-o", "json").stdout)
    assert report == simulated(fleet, load, policy="hpa", capacity=20)
    assert [minute["at"] for minute in report["minutes"]] == [b.stamp(minutes=at) for at in range(41)]
    assert each_minute(report) == [1] * 20 + [3] * 21
    assert [minute["addedHourlyCost"] for minute in report["minutes"]] == [6] * 10 + [18] * 31
    assert report["totalAddedCost"] == 10
    assert report["delayedShare"] == pytest.approx(28 * 10 / (16 * 10 + 48 * 30))
    assert report["warnings"] == report["errors"] == report["unplaced"] == []


def test_spares_take_a_rise_that_an_hpa_has_to_wait_for():
    fleet, load = [RESERVED, b.reservation(count=4), b.autoscaled()], {0: 16, 20: 64, 40: 64}
    ours, hpa = simulated(fleet, load), simulated(fleet, load, policy="hpa")
    assert (each_minute(ours), each_minute(ours, "spares")[0]) == ([4] * 41, 3)
    assert (ours["delayedShare"], ours["totalAddedCost"]) == (0, 0)
    assert (hpa["delayedShare"], set(each_minute(hpa, "spares"))) == (pytest.approx(0.3), {0})


@pytest.mark.parametrize("policy", ["earmark", "hpa"])
def test_a_model_goes_to_zero_and_back(policy):
    report = simulated([RENTED, b.autoscaled()], {0: 8, 10: 0, 30: 8, 50: 8}, policy=policy)
    assert [each_minute(report)[at] for at in (14, 17, 39, 41)] == [1, 0, 0, 1]


def test_a_warm_up_is_left_out_of_every_figure():
    report = simulated([RENTED, b.autoscaled()], {0: 16, 10: 48, 60: 48}, score_from=b.stamp(minutes=30))
    assert (report["start"], len(report["minutes"])) == (b.stamp(minutes=30), 31)
    assert (report["totalAddedCost"], report["delayedShare"], report["deployments"][0]["leastReady"]) == (9, 0, 3)


@pytest.mark.parametrize("state", ["Scheduled", "Active", "Expired"])
def test_a_reservation_counts_by_its_dates_whenever_it_was_saved(state):
    dates = {"startTime": b.stamp(minutes=20), "endTime": b.stamp(minutes=90)}
    reservation = b.reservation(count=1, state=state, available=int(state == "Active"), **dates)
    report = simulated([RESERVED, reservation, b.autoscaled(most=1)], {0: 16, 120: 16})
    assert [report["minutes"][at]["addedHourlyCost"] for at in (0, 29, 31, 89, 91)] == [6, 6, 0, 0, 6]
    assert report["delayedShare"] == 0


def test_what_the_figures_leave_out_is_said_in_text_and_json(run):
    invalid = b.autoscaled("broken", least=5, most=2)
    ended = b.reservation(endTime=b.stamp(days=-1))
    unpriced = [b.inference_class(), b.cluster("east", b.pool(most=2))]
    fleet = [unpriced, ended, b.autoscaled(), b.autoscaled("quiet"), invalid, b.manifest("Widget", "other", {})]
    load = {0: 16, 10: 64, 30: 64}
    text, report = run(fleet, load, check=False), simulated(fleet, load)
    assert text.returncode == 2
    assert "Did not fit for 20 minutes: up to 2 replicas of team/model: " in text.stdout
    assert "Added cost: $0.00, without the nodes of unknown price." in text.stdout
    for said in ("team/quiet: autoscaled but in no row", "no on-demand price", "Widget", "held nothing: bought"):
        assert said in text.stderr
        assert said in "\n".join(report["warnings"])
    assert "minReplicas" in text.stderr
    assert "minReplicas" in report["errors"][0]
    assert [(entry["count"], entry["firstAt"]) for entry in report["unplaced"]] == [(2, b.stamp(minutes=10))]
    assert (report["unpricedNodeHours"], len(report["unread"])) == (pytest.approx(50 / 60), 1)


@pytest.mark.parametrize(
    ("fleet", "load", "warning"),
    [
        (b.deployment(), {0: 1, 5: 1}, "team/model: not autoscaled, so spec.replicas is kept"),
        (b.autoscaled(), {0: 1}, "the replay lasts no time"),
    ],
)
def test_demand_that_tries_no_autoscaler_gets_a_warning(fleet, load, warning):
    assert warning in simulated([RENTED, fleet], load)["warnings"][0]


def test_the_text_of_a_long_replay_is_short(run):
    printed = run([RENTED, b.deployment()], {0: 8, 14 * 24 * 60: 8}).stdout.splitlines()
    assert len(printed) < 25
    assert printed[-2:] == ["Added cost: $2,016.00.", "Delayed: 0.00% of the demand."]


def test_a_manifest_that_cannot_be_read_is_named_before_the_demand_that_needs_it(run):
    failed = run([RENTED], {0: 1}, "-f", "absent.yaml", check=False)
    first, second = failed.stderr.splitlines()
    assert (failed.returncode, failed.stdout) == (2, "")
    assert first.startswith("error: absent.yaml: ")
    assert second.startswith("error: <stdin>:2: deployment: 'team/model' is not a ModelDeployment")


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--capacity", "nan"], "--capacity: nan is not"), (["-f", "-"], "standard input already holds the manifests")],
)
def test_wrong_flags(run, flags, message):
    failed = run([RENTED, b.autoscaled()], {0: 1}, *flags, check=False)
    assert failed.returncode == 2
    assert message in failed.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "keda"}, "policy: 'keda' is not"),
        ({"capacity": 0}, "capacity: 0 is not"),
        ({"hpa_window": 1}, "hpa_window: only the policy hpa"),
        ({"new_node_start": 1, "running_node_start": 2}, "new_node_start: must be at least running_node_start"),
        ({"score_from": b.stamp(days=1)}, "is not within the demand"),
        ({"demand": None}, "demand: None is not"),
        ({"demand": []}, "demand: has no rows"),
        ({"demand": [{"time": b.NOW}]}, "demand: row 1: deployment: is empty"),
        ({"demand": rows({0: 1, 90 * 24 * 60: 1})}, "is more than the limit of 2,000,000"),
    ],
)
def test_wrong_arguments(options, message):
    fleet = [*b.flattened(RENTED), b.autoscaled(), *(b.deployment(f"other-{index}", 0) for index in range(20))]
    with pytest.raises(sdk.BadInputError, match=message):
        sdk.simulate(fleet, **{"demand": rows({0: 1, 10: 1})} | options)
