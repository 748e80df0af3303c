"""A log line and counters for each request that reaches a model."""

import orjson

from earmark.api.base import Json
from earmark.gateway import xds

# Towards an outside backend the header is gone, and the attempt has saved it.
_SOURCES = [{"command": "REQ", "param": xds.CALLER_HEADER}, {"command": "DYNAMIC_METADATA", "param": "original:caller"}]
_CALLER = f"%COALESCE({orjson.dumps({'operators': _SOURCES}).decode()})%"
_INPUT, _OUTPUT = "%DYNAMIC_METADATA(usage:input)%", "%DYNAMIC_METADATA(usage:output)%"
_FIELDS = {
    "start_time": "%START_TIME%",
    "caller": _CALLER,
    "service": "%ROUTE_NAME%",
    "endpoint": "%UPSTREAM_METADATA(earmark:name)%",
    "served_model": "%UPSTREAM_METADATA(earmark:model)%",
    "status": "%RESPONSE_CODE%",
    "duration_ms": "%DURATION%",
    "input_tokens": _INPUT,
    "output_tokens": _OUTPUT,
}


def loggers() -> list[Json]:
    tags = [{"name": "caller", "value_format": _CALLER}, {"name": "model", "value_format": "%ROUTE_NAME%"}]
    code = {"name": "status", "value_format": "%RESPONSE_CODE%"}
    requests = [{"stat": {"name": "requests_total", "tags": [*tags, code]}, "value_fixed": 1}]
    tokens = [
        {"stat": {"name": f"{name}_tokens_total", "tags": tags}, "value_format": value}
        for name, value in (("input", _INPUT), ("output", _OUTPUT))
    ]
    posted = {"header_filter": {"header": {"name": ":method", "string_match": {"exact": "POST"}}}}
    matcher = {"filter": "usage", "path": [{"key": "output"}], "value": {"present_match": True}}
    counted = {"metadata_filter": {"matcher": matcher, "match_if_key_not_found": False}}
    lines = xds.typed("extensions.access_loggers.stream.v3.StdoutAccessLog", log_format={"json_format": _FIELDS})

    def counting(counters: list[Json]) -> Json:
        return xds.typed("extensions.access_loggers.stats.v3.Config", stat_prefix="earmark", counters=counters)

    return [
        {"name": name, "filter": when, "typed_config": config}
        for name, when, config in (
            ("lines", posted, lines),
            ("requests", posted, counting(requests)),
            ("tokens", counted, counting(tokens)),
        )
    ]
