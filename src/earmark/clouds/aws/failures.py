"""AWS's errors, sorted by what to do next. Auto Scaling reports them later, as text that may lack the code."""

import re

from earmark.clouds.cloud import Failure

# The first match wins.
_BY_CODE: list[tuple[Failure, str]] = [
    ("ReservationFull", "ReservationCapacityExceeded"),
    ("Throttled", "RequestLimitExceeded|Throttl|TooManyRequests|ScalingActivityInProgress|ResourceContention"),
    ("NoCapacity", r"Insufficient\w*Capacity|UnfulfillableCapacity|^Unsupported$|InsufficientFreeAddresses"),
    ("QuotaExceeded", "LimitExceeded|CountExceeded|QuotaExceeded"),
    ("Denied", "AccessDenied|Unauthorized|AuthFailure|OptInRequired|Signature|InvalidClientToken|Unrecognized|Expired"),
    ("Gone", "NotFound|NoSuchEntity|InvalidPlacementGroup.Unknown"),
    ("Unavailable", "Internal|Unavailable|ServerException|ServiceFailure"),
]
_BY_TEXT: list[tuple[Failure, str]] = [
    ("ReservationFull", "ReservationCapacityExceeded|reservation does not have sufficient"),
    ("Gone", "InvalidCapacityReservation|capacity reservation.* (not active|does not exist|not found|expired)"),
    ("QuotaExceeded", "(Vcpu|Instance)LimitExceeded|MaxSpotInstanceCount|vCPU limit|max spot instance count"),
    ("NoCapacity", "Insufficient|Unfulfillable|not have sufficient|no spot capacity|not supported in your requested"),
    ("NoCapacity", "not enough free addresses"),
    ("Throttled", "RequestLimitExceeded|request limit exceeded"),
    ("Denied", "not authorized|AccessDenied|UnauthorizedOperation"),
]


def sort_code(code: str, status: int = 400) -> Failure:
    """Return the kind of failure that an API error's code means, or else the one that its HTTP status means."""
    for kind, pattern in _BY_CODE:
        if re.search(pattern, code):
            return kind
    if status >= 500:
        return "Unavailable"
    return "Denied" if status in (401, 403) else "Refused"


def sort_text(text: str) -> Failure:
    """Return the kind of failure that the text of a failed launch describes."""
    return next((kind for kind, pattern in _BY_TEXT if re.search(pattern, text, re.IGNORECASE)), "Refused")
