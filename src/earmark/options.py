"""The defaults, limits and forms of the options that the commands and the Python API share."""

import contextlib
from datetime import UTC, datetime, timedelta

from earmark.errors import BadInputError

DISRUPTION_BUDGET_PERCENT = 10
DRAIN_LEAD_MINUTES = 30
MAX_DRAIN_LEAD_MINUTES = 7 * 24 * 60
ENDING_WITHIN_DAYS = 7
MAX_ENDING_WITHIN_DAYS = 3650
MAX_MIN_SAVING = 1e6
MAX_UNTIL_DAYS = 366
PRICE_LIMIT = 1e6
"""The bound on an hourly price that a user states."""

_MARGIN = timedelta(hours=2)
"""A plan adds to and takes from its time, so one this near to either end of the calendar would overflow."""


def time_in_utc(option: str, value: datetime | str | None) -> datetime:
    """Return the time that an option gives, or the present if it gives none. A time without a zone is in UTC."""
    if value is None:
        return datetime.now(UTC)
    with contextlib.suppress(ValueError, OverflowError):
        time = value if isinstance(value, datetime) else datetime.fromisoformat(str(value).strip().upper())
        time = time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
        if datetime.min.replace(tzinfo=UTC) + _MARGIN <= time <= datetime.max.replace(tzinfo=UTC) - _MARGIN:
            return time
    raise BadInputError(f"{option}: {value!r} is not a time such as 2027-01-15T12:00:00Z")


def end_in_utc(option: str, value: datetime | str, start: datetime) -> datetime:
    """Return the time up to which an option asks for a plan to be played forward from the start."""
    end = time_in_utc(option, value)
    if not timedelta(0) <= end - start <= timedelta(days=MAX_UNTIL_DAYS):
        allowed = f"from the time of the plan, {start:%Y-%m-%dT%H:%M:%SZ}, to {MAX_UNTIL_DAYS} days after it"
        raise BadInputError(f"{option}: {end:%Y-%m-%dT%H:%M:%SZ} is outside the range {allowed}")
    return end
