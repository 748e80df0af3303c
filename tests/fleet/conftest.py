import subprocess
import sys

import pytest


@pytest.fixture(scope="module")
def other_cluster(binaries, tmp_path_factory):
    """The kubeconfig of a cluster that Earmark did not make, with two labelled nodes."""
    folder = tmp_path_factory.mktemp("existing")
    command = [sys.executable, "-m", "tests.fleet.existing_cluster", binaries, folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "up\n"
            yield folder / "cluster/kubeconfig"
        finally:
            process.terminate()
