"""Builds and records Events."""

import logging
from datetime import datetime

from earmark.api import labels
from earmark.api.base import Json
from earmark.kube import apis
from earmark.kube.client import Client
from earmark.kube.errors import KubeError

log = logging.getLogger(__name__)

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


async def record(client: Client, document: Json) -> None:
    """Store an Event. One that is refused is only logged, so that it holds up nothing that it tells of."""
    try:
        await client.apply(document)
    except KubeError as error:
        log.warning("event not recorded namespace=%s name=%s error=%s", *apis.key_of(document), error)
