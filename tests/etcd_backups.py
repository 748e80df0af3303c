"""Backs up and restores a local etcd as an operator would: with etcdctl, and a restart of its API servers."""

import asyncio
import contextlib
import shutil
import subprocess

import psutil


async def _etcdctl(site, *args):
    run = await asyncio.to_thread(subprocess.run, [site.binaries / "etcdctl", *args], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


async def back_up(site, etcd):
    """Save a snapshot beside the data, in place of the last one."""
    tls = f"--cacert={etcd.pki.authority}", f"--cert={etcd.pki.certificate}", f"--key={etcd.pki.key}"
    await _etcdctl(site, f"--endpoints={etcd.url}", *tls, "snapshot", "save", site.folder / "backup")


def _children_with(*flags):
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if set(flags) & set(child.cmdline()):
                yield child


async def restore(site, etcd, *kubeconfigs):
    """Roll etcd back to the snapshot.

    It is killed with its API servers and the components that use these kubeconfigs. Their Sites start them again.
    """
    data, restored = site.folder / "data", site.folder / "restored"
    peers = f"https://127.0.0.1:{(site.folder / 'peer.port').read_text()}"
    membership = f"--initial-cluster=default={peers}", f"--initial-advertise-peer-urls={peers}"
    await _etcdctl(site, "snapshot", "restore", site.folder / "backup", f"--data-dir={restored}", *membership)
    # Nothing is awaited from here on, so no program is started again before the data is in place.
    components = (f"--kubeconfig={path}" for path in kubeconfigs)
    for child in list(_children_with(f"--etcd-servers={etcd.url}", f"--data-dir={data}", *components)):
        child.kill()
    shutil.rmtree(site.folder / "lost", ignore_errors=True)
    data.rename(site.folder / "lost")
    restored.rename(data)
