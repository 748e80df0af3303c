"""The doctor's checks, and what each can conclude."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from earmark.api.base import Json
from earmark.planner.refusals import first_few

COMPETES = "may launch a node for the same pending pod as Earmark"
KEEP_APART = "Set spec.pods.provision to Selected, and select pods that only Earmark's nodes match."
"""What any other autoscaler does, and the cure."""

_MAX_NAMED = 6
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s]*@")


class Check(StrEnum):
    """A topic that the doctor checks. Findings are reported in this order."""

    CREDENTIALS = "Credentials"
    APIS = "Apis"
    PERMISSIONS = "Permissions"
    QUOTAS = "Quotas"
    CLUSTER = "Cluster"
    KUBERNETES_VERSION = "KubernetesVersion"
    RESERVATIONS = "Reservations"
    POOLS = "Pools"
    SUBNETS = "Subnets"
    SECURITY_GROUPS = "SecurityGroups"
    NODE_IDENTITY = "NodeIdentity"
    CLUSTER_ACCESS = "ClusterAccess"
    DRA = "Dra"
    AUTOSCALERS = "Autoscalers"


class Outcome(StrEnum):
    """How a check ended."""

    PASS = "Pass"
    WARN = "Warn"
    """Earmark can start, but may not be able to do all that is asked of it."""
    FAIL = "Fail"
    UNKNOWN = "Unknown"
    """The check could not run, or its input does not settle it."""


@dataclass(frozen=True)
class Verdict:
    """One conclusion. Every outcome but a pass has a cure."""

    outcome: Outcome
    message: str
    cure: str | None = None


def passed(message: str) -> Verdict:
    return Verdict(Outcome.PASS, message)


def warning(message: str, cure: str) -> Verdict:
    return Verdict(Outcome.WARN, message, cure)


def failed(message: str, cure: str) -> Verdict:
    return Verdict(Outcome.FAIL, message, cure)


def unknown(message: str, cure: str) -> Verdict:
    return Verdict(Outcome.UNKNOWN, message, cure)


class Finding(NamedTuple):
    """A verdict, with the check that reached it and the account or cluster that it is about."""

    subject: str
    check: Check
    verdict: Verdict


def listed(names: Iterable[str]) -> str:
    """Return the first few of the names in order, and how many more there are."""
    return first_few(sorted(set(names)), _MAX_NAMED)


def report(findings: list[Finding]) -> Json:
    """Return the findings as JSON, by subject and then by check, with a count of each outcome."""
    subjects = list(dict.fromkeys(finding.subject for finding in findings))
    ordered = sorted(
        dict.fromkeys(findings), key=lambda found: (subjects.index(found.subject), [*Check].index(found.check))
    )
    return {
        "findings": [
            {
                "subject": subject,
                "check": check.value,
                "outcome": verdict.outcome.value,
                "message": _URL_PASSWORD.sub("", verdict.message),
                "cure": verdict.cure,
            }
            for subject, check, verdict in ordered
        ],
        "counts": {outcome.value: sum(found.verdict.outcome is outcome for found in ordered) for outcome in Outcome},
    }
