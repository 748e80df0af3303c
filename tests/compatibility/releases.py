"""Earlier releases of Earmark, taken from git history so that a test can run them."""

import io
import re
import subprocess
import sys
import tarfile
from pathlib import Path

RELEASES = {
    "0.1.0": "46386621d2213003397747b09f2dfd1c1f8251f6",
}
"""Each release's version and commit."""

_ROOT = Path(__file__).parents[2]


def unpack(commit, folder):
    """Put a release in a folder, and return the environment in which Python imports it in place of this checkout."""
    archive = subprocess.run(["git", "-C", _ROOT, "archive", commit], capture_output=True)
    assert archive.returncode == 0, (
        f"this test needs commit {commit}; in a shallow clone, run `git fetch --unshallow`: {archive.stderr.decode()}"
    )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    _install_what_has_changed(folder / "requirements.lock", folder / "libraries")
    return {"PYTHONPATH": f"{folder / 'src'}:{folder / 'libraries'}"}


def _install_what_has_changed(lock, target):
    """Install the release's own version of each library that this checkout has since upgraded or dropped."""
    current = _requirements(_ROOT / "requirements.lock")
    if changed := [entry for pin, entry in _requirements(lock).items() if pin not in current]:
        (wanted := lock.with_name("changed.lock")).write_text("\n".join(changed), encoding="utf-8")
        flags = ["--quiet", "--require-hashes", "--no-deps", f"--target={target}", f"--requirement={wanted}"]
        subprocess.run([sys.executable, "-m", "pip", "install", *flags], check=True)


def _requirements(lock):
    """Return a lock file's entries, with their hashes, by `name==version`."""
    entries = re.split(r"\n(?=\S)", lock.read_text(encoding="utf-8").strip())
    return {entry.split()[0]: entry for entry in entries}
