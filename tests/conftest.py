import asyncio
from pathlib import Path

import pytest

from earmark.local import packages
from tests.driving import LocalFleet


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
