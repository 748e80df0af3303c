"""`earmark doctor`: checks accounts and clusters before the first node is bought. It only reads."""

import asyncio
import itertools
import os
import platform
import re
import sys
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from earmark.api.base import Json
from earmark.api.inference_cluster import InferenceCluster
from earmark.api.kinds import only
from earmark.cli.output import complain, print_json, say
from earmark.clouds.doctor.account import Request
from earmark.clouds.doctor.examination import examine, scopes_of
from earmark.doctor.findings import Outcome, report
from earmark.errors import BadInputError
from earmark.files.documents import documents_in
from earmark.files.manifests import read_manifests
from earmark.files.unread import unread_warnings
from earmark.kube import kubeconfig

NOT_ALL_CHECKED = 3
"""The exit status when no check failed, but one could not run."""

_PRINCIPAL = r"arn:aws[-a-z]*:(iam::\d{12}:(user|role)|sts::\d{12}:assumed-role)/\S+"


def run(
    paths: list[Path],
    only_cluster: str | None,
    regions: list[str],
    projects: list[str],
    config_path: Path | None,
    principal: str | None,
    seconds: float,
    output: str,
) -> int:
    """Check what is named, print the findings, and return the exit status."""
    if principal and not re.fullmatch(_PRINCIPAL, principal):
        raise BadInputError(
            "--principal: give the ARN of an IAM role or user, such as arn:aws:iam::111122223333:role/NAME"
        )
    given, now = read_manifests(documents_in(paths)), datetime.now(UTC)
    request = Request(list(given.objects.values()), now, seconds, principal)
    clusters = [cluster for cluster in only(InferenceCluster, request.given) if only_cluster in (None, cluster.name)]
    errors = given.errors
    if (paths or only_cluster) and not clusters and not errors:
        errors = [f"the files hold no InferenceCluster {only_cluster or ''}".strip()]
    scopes, config = scopes_of(clusters, regions, projects), kubeconfig.load(config_path) if config_path else None
    findings = asyncio.run(examine(request, clusters, scopes, config))
    about = {"version": version("earmark"), "python": platform.python_version(), "time": f"{now:%Y-%m-%dT%H:%M:%SZ}"}
    warnings = given.warnings + unread_warnings(given.unread)
    data: Json = about | report(findings) | {"errors": errors, "warnings": warnings}
    if output == "json":
        print_json(data)
    elif findings:
        _print_text(data)
    for warning in warnings:
        complain(warning, "warning")
    for error in errors:
        complain(error)
    if errors:
        return 2
    return 1 if data["counts"][Outcome.FAIL] else NOT_ALL_CHECKED if data["counts"][Outcome.UNKNOWN] else 0


def exit_at_once(status: int) -> NoReturn:
    """Exit without waiting for the SDKs' threads. One whose call was given up on could keep trying for minutes."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _print_text(data: Json) -> None:
    say(f"Earmark {data['version']} on Python {data['python']}, {data['time']}")
    for subject, findings in itertools.groupby(data["findings"], lambda finding: finding["subject"]):
        say()
        say(subject)
        checks: dict[tuple[str, str, str | None], list[str]] = {}
        for finding in findings:
            checks.setdefault((finding["outcome"], finding["message"], finding["cure"]), []).append(finding["check"])
        for (outcome, message, cure), names in checks.items():
            say(f"  {outcome.upper():<8} {', '.join(names)}: {message}")
            if cure:
                say(f"  {'':<8} Cure: {cure}")
    say()
    say(", ".join(f"{count} {outcome.lower()}" for outcome, count in data["counts"].items()))
