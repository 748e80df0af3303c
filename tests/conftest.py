import asyncio
import contextlib
import os
import shutil
from pathlib import Path

import hypothesis
import pytest
from hypothesis.internal.conjecture import providers
from hypothesis.internal.constants_ast import Constants

from earmark.local import packages
from tests import scheduling
from tests.driving import PATIENCE_SECONDS, LocalFleet

# Before any SDK is imported: no test may find real credentials, or ask a metadata service for them.
for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "GCLOUD_", "CLOUDSDK_"))]:
    del os.environ[name]
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true", "CLOUDSDK_CONFIG": os.devnull}
os.environ |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"), os.devnull)

# Every run draws the same examples, and none fails for being slow, so a busy machine cannot turn a test red.
hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("repeatable")
# Hypothesis also draws constants from the modules that are loaded, and those depend on which tests a worker ran before.
providers.HypothesisProvider._local_constants = Constants()


def pytest_xdist_make_scheduler(config, log):
    return scheduling.SharedFixtureScheduling(config, log)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        items.sort(key=scheduling.start_order)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Show the end of the fleet's log with a failure, since the fleet's files are removed after its tests."""
    report = yield
    if report.failed and call.when == "call" and isinstance(fleet := item.funcargs.get("fleet"), LocalFleet):
        with contextlib.suppress(FileNotFoundError):
            report.sections.append(("The fleet's log", "\n".join(fleet.log().splitlines()[-40:])))
    return report


@pytest.fixture(scope="session")
def binaries():
    return asyncio.run(packages.programs(packages.KUBERNETES))


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """A running local fleet, shared by the tests of one file."""
    fleet = LocalFleet(tmp_path_factory.mktemp("home"))
    try:
        fleet.run("up")
        yield fleet
        assert "Traceback" not in fleet.log(), fleet.log()
    finally:
        fleet.run("down", "--purge")


@pytest.fixture(scope="session")
def sample_manifests():
    folder = Path(__file__).parents[2] / "shared/data/manifests"
    if not folder.is_dir():
        pytest.skip("Modelplane's sample manifests are not beside this checkout")
    return sorted(folder.rglob("*.yaml"))


@pytest.fixture
def page():
    """In headless Chromium. An error, a dialog or a request that leaves loopback fails the test."""
    from playwright.sync_api import expect, sync_playwright

    if not (program := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("Chromium is not on the PATH")
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    with sync_playwright() as playwright:
        flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        page, mishaps = playwright.chromium.launch(executable_path=program, args=flags).new_page(), []
        page.on("pageerror", lambda error: mishaps.append(error))
        page.on("dialog", lambda dialog: (mishaps.append(dialog), dialog.dismiss()))
        page.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or mishaps.append(sent))
        yield page
        assert mishaps == []
