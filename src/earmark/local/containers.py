"""What a container becomes on the local fleet: a command line and an environment."""

import base64
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

from earmark.api import labels
from earmark.api.base import Json
from earmark.api.core import labels_of
from earmark.errors import EarmarkError
from earmark.kube import apis
from earmark.kube.apis import Key
from earmark.kube.client import Client
from earmark.processes import LOOPBACK

EARMARK_IMAGE = "earmark:local"


def main_container(pod: Json) -> Json:
    """Only one process runs for a pod. Its other containers are simulated as running."""
    containers = pod["spec"]["containers"]
    return dict(next((each for each in containers if each["name"] == "engine"), containers[0]))


def is_earmark(container: Json) -> bool:
    return bool(container["image"] == EARMARK_IMAGE)


def needs_a_process(pod: Json) -> bool:
    """Any other pod is only said to run."""
    container = main_container(pod)
    return labels.MODEL_REPLICA in labels_of(pod) or is_earmark(container) or "llama.cpp" in container["image"]


def _expand(text: str, env: dict[str, str]) -> str:
    return re.sub(
        r"\$\$|\$\(([^)]*)\)", lambda match: env.get(match[1], match[0]) if match[1] is not None else "$", text
    )


def mounted(pod: Json, env: dict[str, str], folder_of: Callable[[Key], Path]) -> dict[str, str]:
    """A variable that names a claim's mount point gets the claim's folder."""
    claims = {each["name"]: each.get("persistentVolumeClaim") for each in pod["spec"].get("volumes", [])}
    for mount in main_container(pod).get("volumeMounts", []):
        if claim := claims.get(mount["name"]):
            folder = str(folder_of((pod["metadata"]["namespace"], claim["claimName"])))
            env = {key: folder if each == mount["mountPath"] else each for key, each in env.items()}
    return env


def command(container: Json, env: dict[str, str], port: int) -> tuple[list[str], dict[str, str]]:
    """No image is pulled and no command of a manifest is run: each is one of three programs that Earmark has."""
    args = [_expand(each, env) for each in container.get("args", [])]
    python, own = (
        [sys.executable, "-P", "-m"],
        {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_") and key != "HF_TOKEN"},
    )
    if is_earmark(container):
        theirs = {key: value for key, value in env.items() if key.startswith(("EARMARK_", "HF_"))}
        return [*python, "earmark", *args], own | theirs | {
            "EARMARK_LISTEN": f"{LOOPBACK}:{port}",
            "EARMARK_WORKERS": "1",
        }
    if "llama.cpp" in container["image"]:
        theirs = {
            key: value for key, value in env.items() if key.startswith("LLAMA_") or key in ("HF_TOKEN", "HF_HUB_CACHE")
        }
        return [*python, "earmark.local.llama", str(port), *args], own | theirs
    return [
        *python,
        "earmark.local.stand_in",
        str(port),
        container["image"],
        env.get("MODELPLANE_SERVED_MODEL_NAME", ""),
    ], own | {key: value for key, value in env.items() if key.startswith("MODELPLANE_")}


async def environment(client: Client, pod: Json, container: Json) -> dict[str, str]:
    env: dict[str, str] = {}
    for each in container.get("env", []):
        value = (
            await _referenced(client, pod, each["valueFrom"])
            if "valueFrom" in each
            else _expand(each.get("value", ""), env)
        )
        if value is not None:
            env[each["name"]] = value
    return env


async def _referenced(client: Client, pod: Json, source: Json) -> str | None:
    metadata = pod["metadata"]
    for field, api in (("secretKeyRef", apis.SECRETS), ("configMapKeyRef", apis.CONFIG_MAPS)):
        if reference := source.get(field):
            holder = await client.get(api, (metadata["namespace"], reference["name"])) or {}
            value = holder.get("data", {}).get(reference["key"])
            if value is None and not reference.get("optional"):
                raise EarmarkError(
                    f"{api.kind} {metadata['namespace']}/{reference['name']} has no key {reference['key']}"
                )
            return base64.b64decode(value).decode(errors="replace") if value and api is apis.SECRETS else value
    fields = {f"metadata.{name}": metadata[name] for name in ("name", "namespace", "uid")}
    fields |= {
        f"metadata.{kind}['{key}']": each
        for kind in ("labels", "annotations")
        for key, each in metadata.get(kind, {}).items()
    }
    fields |= {"spec.nodeName": pod["spec"]["nodeName"], "status.podIP": LOOPBACK, "status.hostIP": LOOPBACK}
    return fields.get(source.get("fieldRef", {}).get("fieldPath"))
