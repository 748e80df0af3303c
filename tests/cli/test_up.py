"""What `earmark up` refuses before it starts anything."""

import asyncio
import platform

import pytest

from earmark.errors import EarmarkError
from earmark.local import packages
from tests.driving import earmark


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("reservations: [{provider: EKS, id: cr-1, zone: us-east-1a, instanceType: a}]", "reservations[0].count"),
        ("reservations: [{provider: GKE, zone: us-central1-a, instanceType: a, count: 1}]", "reservations[0].name"),
        ("reservation: []", "reservation: unknown field"),
    ],
)
def test_a_bad_cloud_file(tmp_path, text, words):
    (path := tmp_path / "cloud.yaml").write_text(text)
    run = earmark("up", "--cloud", path, home=tmp_path / "home", check=False)
    assert (run.returncode, f"{path}: {words}" in run.stderr) == (2, True), run.stderr
    assert not (tmp_path / "home").exists()


def test_a_folder_that_lacks_programs(tmp_path):
    run = earmark("up", "--binaries", tmp_path, home=tmp_path / "home", check=False)
    assert (run.returncode, "lacks etcd, kube-apiserver" in run.stderr) == (2, True)


def test_a_platform_without_binaries(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    with pytest.raises(EarmarkError, match=r"riscv64.*--binaries FOLDER"):
        asyncio.run(packages.programs(packages.KUBERNETES))


@pytest.mark.parametrize("command", [["status"], ["kubectl", "get", "pods"], ["explain", "md/model"]])
def test_commands_say_when_the_fleet_is_down(tmp_path, command):
    run = earmark(*command, home=tmp_path, check=False)
    assert (run.returncode, "earmark up" in run.stderr) == (1, True)
