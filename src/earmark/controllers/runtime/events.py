"""Builds the Events that controllers record."""

from datetime import datetime

from earmark.api import labels
from earmark.api.base import Json
from earmark.kube import apis

_LONGEST_MESSAGE = 1024


def event(about: Json, type: str, reason: str, message: str, now: datetime, occasion: str = "") -> Json:
    """Return an Event about an object. Its name is derived, so it replaces the last one of the same `occasion`."""
    identity = {field: about["metadata"][field] for field in ("namespace", "name", "uid")}
    name = labels.derived_name(identity["name"], identity["uid"] + occasion, limit=253, digits=16)
    stamp = f"{now:%Y-%m-%dT%H:%M:%SZ}"
    return apis.EVENTS.new(
        (identity["namespace"], name),
        involvedObject={"apiVersion": about["apiVersion"], "kind": about["kind"]} | identity,
        type=type,
        reason=reason,
        message=message[:_LONGEST_MESSAGE],
        source={"component": "earmark"},
        firstTimestamp=stamp,
        lastTimestamp=stamp,
    )
