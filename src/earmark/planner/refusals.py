"""Why something may not run somewhere, or has to leave. Logic reads the reason, and people read the text."""

from collections import Counter
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple

_DETAILS_SHOWN = 2


class Reason(StrEnum):
    """The rule behind a refusal. Each value is the wording that users see, and the JSON output repeats it."""

    # The work's own constraints rule an offering out.
    CLUSTER_NOT_SELECTED = "clusterSelector not matched"
    NODE_NOT_SELECTED = "node selector not matched"
    LABEL_UNKNOWN = "label not known before the launch"
    TAINT_NOT_TOLERATED = "taint not tolerated"
    NO_ACCESS = "no access to the reservation"
    NOT_RESERVED = "not reserved"
    INTERRUPTIBLE = "interruptible under RequireOnDemand"
    NOT_PINNED_RESERVATION = "not the pinned reservation"
    NO_DRA = "cluster does not serve DRA"
    NO_CACHE_STORAGE = "no cache storage"
    SERVICE_ACCOUNT_NOT_LISTED = "service account not allowed"
    CLUSTER_ALREADY_USED = "cluster already used"
    START_BACKOFF = "backing off after a failed start"
    ZONE_UNKNOWN = "zone unknown"
    ZONE_RULED_OUT = "zone ruled out by anti-affinity or spread"
    DOMAIN_RULED_OUT = "ruled out by anti-affinity or spread"
    TOPOLOGY_LABEL_MISSING = "no label for the topology key"
    POD_AFFINITY_NOT_MET = "pod affinity not met"

    # A pod does not fit the machine.
    NO_CLAIMABLE_DEVICE = "no claimable device"
    NO_MATCHING_DEVICE = "no matching device"
    SELECTOR_FAILED = "selector failed"
    NO_CPU_REQUEST = "no CPU request"
    NODE_TOO_SMALL = "node too small"
    RESOURCE_NOT_OFFERED = "resource not offered"
    RESOURCE_NOT_ADVERTISED = "resource not advertised"
    DAEMON_CONFLICT = "conflict with a DaemonSet"
    NOT_BOUND = "not bound by the scheduler"

    # A reservation takes no work.
    RESERVATION_NOT_READ = "reservation not read from the cloud"
    RESERVATION_NOT_FOUND = "reservation not found in the cloud"
    RESERVATION_UNUSABLE = "reservation unusable"
    RESERVATION_SIZE_UNKNOWN = "reservation's size unknown"
    RESERVATION_NOT_STARTED = "reservation not started"
    RESERVATION_DRAINING = "reservation in its drain window"
    RESERVATION_KEPT = "reservation kept for replicas that must move"
    RESERVATION_ENDED = "reservation ended"
    RESERVATION_BEING_DELETED = "reservation being deleted"
    RESERVATION_DELETED = "reservation deleted"
    RESERVATION_NOT_SELECTED = "no pool selects it"
    RESERVATION_MISMATCH = "does not match the pool"

    # An offering cannot grow.
    RESERVATION_FULL = "reservation full"
    POOL_FULL = "pool full"
    POOL_UNUSABLE = "pool unusable"
    GROUP_QUOTA_REACHED = "node group quota reached"
    LAUNCH_FAILED = "launch failed"
    CLUSTER_BEING_DELETED = "cluster being deleted"
    NO_ROOM_TOGETHER = "room for each engine but not for all together"
    HAS_ROOM = "has room now"

    # A quota keeps the work waiting.
    QUOTA_GPU_LIMIT = "quota's GPU limit reached"
    QUOTA_COST_LIMIT = "quota's cost limit reached"
    QUOTA_PRICE_UNKNOWN = "price unknown under a cost limit"
    NOT_LENT = "guaranteed and not lent"
    BEING_FREED = "GPUs being freed for it"

    # Running work has to leave.
    GROUP_BEING_DELETED = "node group being deleted"
    NO_LONGER_OFFERED = "no longer offered"
    POOL_OVER_MAXIMUM = "pool over its maximum"
    TOO_FEW_CLUSTERS = "too few clusters"
    OLDER_TEMPLATE = "older template"
    SCALED_DOWN = "scaled down"
    SPARE_GAVE_WAY = "spare gave way"
    WITHDRAWN = "withdrawn before it served"
    CANNOT_START = "cannot start"
    NO_ROOM_ON_POOL = "no room on its pool"
    CHEAPER_ELSEWHERE = "cheaper elsewhere"
    MAKING_ROOM = "making room for work that waits or is dearer"
    DISPLACED = "making room for work that must move"
    PREEMPTED = "preempted"
    RECLAIMED = "borrowed GPUs taken back"
    BACKFILL_GAVE_WAY = "backfill gave way to a model"
    BACKFILL_MAY_NOT_RENT = "backfill may not rent"
    TO_GUARANTEED = "moving to its team's guaranteed GPUs"
    FAIR_SHARE = "sharing borrowed GPUs fairly"
    BEING_REPLACED = "being replaced"
    NODE_DRIFTED = "node drifted"
    NODE_EXPIRED = "node expired"
    NODE_INTERRUPTED = "node being taken away"

    # Running work is not moved by choice.
    DO_NOT_DISRUPT = "marked do-not-disrupt"
    DISRUPTION_BUDGET = "held by a PodDisruptionBudget"
    NODE_BUDGET = "held by the cluster's disruption budget"
    NO_ROOM_ELSEWHERE = "no room elsewhere"
    NOT_EVICTABLE = "not safe to evict"
    NOT_SETTLED = "not settled"
    MOVED_TOO_OFTEN = "moved too often"
    LEFT_ALONE = "left alone while too little is known"


QUOTA_LIMITS = (Reason.QUOTA_GPU_LIMIT, Reason.QUOTA_COST_LIMIT, Reason.QUOTA_PRICE_UNKNOWN)
"""The reasons that a team cures by having a limit of its quota changed."""


class Refusal(NamedTuple):
    """One rule's answer of no, with the names and amounts that a user needs to act on it."""

    reason: Reason
    detail: str = ""
    """It never names an object of another namespace."""

    @property
    def rule(self) -> str:
        """The reason's wording, without the detail."""
        return str(self.reason)

    def __str__(self) -> str:
        return f"{self.reason} ({self.detail})" if self.detail else self.rule


PREEMPTED = Refusal(Reason.PREEMPTED, "work of a higher priority has nowhere else to go")


def counted(refusals: Iterable[tuple[Refusal, int]]) -> str:
    """Summarise any number of refusals, each with its count, as one short list with the commonest reason first."""
    counts: Counter[Reason] = Counter()
    details: dict[Reason, set[str]] = {}
    for refusal, count in refusals:
        counts[refusal.reason] += count
        details.setdefault(refusal.reason, set()).update(filter(None, [refusal.detail]))
    parts = []
    for reason, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        shown = sorted(details[reason])
        if len(shown) > _DETAILS_SHOWN:
            shown[_DETAILS_SHOWN:] = [f"and {len(shown) - _DETAILS_SHOWN} more"]
        parts.append(f"{count} {Refusal(reason, '; '.join(shown))}")
    return ", ".join(parts)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def first_few(names: Sequence[str], most: int) -> str:
    """Return up to `most` of the names, and how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
