"""Envoy's statistics of each service's load: the loggers that keep them, and how they are read."""

import re
from typing import NamedTuple

from earmark.api.base import Json
from earmark.gateway import xds

PREFIX = "load"

_SERIES = re.compile(
    rf'^envoy_{PREFIX}_(attempts|polls|unavailable)_(active|total)\{{to="([^"]+)"\}} (\d+)$', re.MULTILINE
)


class Series(NamedTuple):
    """The requests of one service that one deployment answers. Without a deployment, those that wait for a backend."""

    service: str
    deployment: str | None


class Reading(NamedTuple):
    """The statistics at one moment."""

    active: dict[Series, int]
    totals: dict[Series, int]
    """Counters, which move even for a request that begins and ends between two readings."""
    refused: dict[str, int]
    """By service, a counter of the requests that were refused for want of a backend."""


def destination(service: str, deployment: str) -> str:
    """Return the tag of a backend's statistics, which its endpoints have in their metadata."""
    return f"{service}/{deployment}"


def _logger(name: str, to: str, span: tuple[str, str] | None = None, **fields: object) -> Json:
    """Return a logger with a counter, and with a gauge of the streams that are between the two log types of `span`."""
    tags = [{"name": "to", "value_format": to}]
    stats: Json = {"counters": [{"stat": {"name": f"{name}_total", "tags": tags}, "value_fixed": 1}]}
    if span:
        pair = {"add_log_type": span[0], "sub_log_type": span[1]}
        stats["gauges"] = [{"stat": {"name": f"{name}_active", "tags": tags}, "value_fixed": 1, "add_subtract": pair}]
    config = xds.typed("extensions.access_loggers.stats.v3.Config", stat_prefix=PREFIX, **stats)
    return {"name": name, "typed_config": config, **fields}


def router_settings() -> Json:
    """Return the router's fields that count attempts. Unlike a host's own gauge, these outlast a change of backends."""
    logger = _logger("attempts", "%UPSTREAM_METADATA(earmark:to)%", ("UpstreamPoolReady", "UpstreamEnd"))
    return {"upstream_log": [logger], "upstream_log_options": {"flush_upstream_log_on_upstream_stream": True}}


def poll_settings() -> Json:
    """Return the fields with which the listener that held requests poll counts them. Each has one poll open."""
    logger = _logger("polls", f"%REQ({xds.MODEL_HEADER})%", ("DownstreamStart", "DownstreamEnd"))
    return {"access_log": [logger], "access_log_options": {"flush_access_log_on_new_request": True}}


def unavailable_logger() -> Json:
    """Return the logger that counts 503s, by their service and by the kind of backend that gave them, if any did."""
    return _logger("unavailable", "%ROUTE_NAME%/%UPSTREAM_METADATA(earmark:kind)%", filter=xds.has_status("EQ", 503))


def reading_of(metrics: str) -> Reading:
    """Return what the statistics say, given in Prometheus's format."""
    reading = Reading({}, {}, {})
    for name, kind, to, value in _SERIES.findall(metrics):
        service, _, backend = (to, "", None) if name == "polls" else to.rpartition("/")
        if "/" not in service:
            continue
        if name != "unavailable":
            (reading.active if kind == "active" else reading.totals)[Series(service, backend)] = int(value)
        elif backend in ("", "-"):
            reading.refused[service] = int(value)
    return reading
