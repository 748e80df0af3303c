"""Installs charts with the helm program, on the one cluster that it is given."""

import asyncio
import contextlib
import dataclasses
import os
import tempfile
from asyncio.subprocess import DEVNULL, PIPE
from pathlib import Path

import orjson

from earmark.errors import EarmarkError
from earmark.kube import fence
from earmark.kube.kubeconfig import Kubeconfig, kubeconfig_text
from earmark.workloads.device_drivers import Release

_SECONDS = 180


class HelmError(EarmarkError):
    """The helm program is missing, failed or did not finish."""


async def _helm(config: Kubeconfig, release: Release, *args: str, values: bytes = b"") -> bytes:
    if config.tokens:
        config = dataclasses.replace(config, token=(await config.tokens())[0])
    with tempfile.TemporaryDirectory() as folder:  # Only we can read it, and no token is on a command line.
        (path := Path(folder, "kubeconfig")).write_bytes(kubeconfig_text({"cluster": config}))
        env = {name: value for name, value in os.environ.items() if not name.startswith("HELM_KUBE")}
        env = {"HELM_CACHE_HOME": folder, "KUBECACHEDIR": folder} | env
        command = ["helm", *args, f"--kubeconfig={path}", f"--namespace={release.namespace}"]
        fence.before_write()
        try:
            process = await asyncio.create_subprocess_exec(
                *command, stdin=PIPE if values else DEVNULL, stdout=PIPE, stderr=PIPE, env=env
            )
        except FileNotFoundError:
            raise HelmError("helm is not on the controller's PATH; install it there") from None
        try:
            output, complaint = await asyncio.wait_for(process.communicate(values or None), _SECONDS)
        except TimeoutError:
            raise HelmError(f"helm {args[0]} did not finish in {_SECONDS} s") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
    if process.returncode:
        raise HelmError(f"helm {args[0]}: {complaint.decode(errors='replace').strip()[-500:]}")
    return output


async def install(config: Kubeconfig, release: Release) -> None:
    """Install or upgrade a release."""
    # A try that was cut short leaves its release pending, and helm then refuses every later try.
    for pending in orjson.loads(await _helm(config, release, "list", "--pending", "--output=json")):
        if pending["name"] == release.name:
            undo = "uninstall" if pending["status"] == "pending-install" else "rollback"
            await _helm(config, release, undo, release.name)
    source = [f"--repo={release.chart.repository}"] if release.chart.repository else []
    source += [f"--version={release.chart.version}"] if release.chart.version else []
    command = ["upgrade", "--install", release.name, release.chart.name, *source, "--values=-"]
    await _helm(config, release, *command, values=orjson.dumps(release.values))


async def uninstall(config: Kubeconfig, release: Release) -> None:
    await _helm(config, release, "uninstall", release.name, "--ignore-not-found")
