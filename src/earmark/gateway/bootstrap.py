"""The part of Envoy's configuration that never changes. A change to a listener would cut the streams on it."""

from pathlib import Path

from earmark.api.base import Json
from earmark.api.route_table import ProxyRole
from earmark.gateway import xds

MAX_BODY_BYTES = 50 * 2**20
CLUSTERS_FILE, ROUTES_FILE, ADMIN_SOCKET = "clusters.json", "routes.json", "admin.sock"


def bootstrap(role: ProxyRole, host: str, port: int, folder: Path) -> Json:
    def watched(name: str) -> Json:
        return {"path_config_source": {"path": str(folder / name)}, "resource_api_version": "V3"}

    manager = xds.typed(
        "extensions.filters.network.http_connection_manager.v3.HttpConnectionManager",
        stat_prefix="proxy",
        rds={"route_config_name": "routes", "config_source": watched(ROUTES_FILE)},
        http_filters=[
            *([xds.lua_filter("find_model.lua")] if role == "gateway" else []),
            xds.http_filter("router", "Router", suppress_envoy_headers=True),
        ],
        # Without these, `/v1/../..` would reach another team's replica through the edge.
        normalize_path=True,
        merge_slashes=True,
        path_with_escaped_slashes_action="UNESCAPE_AND_FORWARD",
        use_remote_address=True,
        local_reply_config={"mappers": _error_bodies()},
    )
    listener = {
        "name": "http",
        "address": {"socket_address": {"address": host, "port_value": port}},
        "per_connection_buffer_limit_bytes": MAX_BODY_BYTES,
        "filter_chains": [
            {"filters": [{"name": "envoy.filters.network.http_connection_manager", "typed_config": manager}]}
        ],
    }
    return {
        "node": {"id": role, "cluster": "earmark"},
        "admin": {"address": {"pipe": {"path": str(folder / ADMIN_SOCKET)}}},
        "static_resources": {"listeners": [listener]},
        "dynamic_resources": {"cds_config": watched(CLUSTERS_FILE)},
    }


def _error_bodies() -> list[Json]:
    def status(operator: str, code: int) -> Json:
        value = {"default_value": code, "runtime_key": f"earmark.status_{code}"}
        return {"status_code_filter": {"comparison": {"op": operator, "value": value}}}

    def mapper(when: Json, type: str, code: str | None) -> Json:
        error = {"message": "%LOCAL_REPLY_BODY%", "type": type, "param": None, "code": code}
        return {"filter": when, "body_format_override": {"json_format": {"error": error}}}

    names_model = {"header_filter": {"header": {"name": xds.MODEL_HEADER, "present_match": True}}}
    return [
        mapper(
            {"and_filter": {"filters": [status("EQ", 404), names_model]}}, "invalid_request_error", "model_not_found"
        ),
        mapper(status("GE", 500), "server_error", None),
        mapper(status("GE", 400), "invalid_request_error", None),
    ]
