"""Envoy's TLS settings: mutual between gateway and edge, and ordinary towards callers and outside backends."""

from collections.abc import Iterable

from earmark.api.base import Json
from earmark.api.route_table import Identity, KeyPair, certified_name
from earmark.gateway import xds


def socket(context: Json) -> Json:
    """Return the transport socket that speaks TLS with this context."""
    return {"name": "envoy.transport_sockets.tls", "typed_config": context}


def _context(side: str, common: Json, **fields: object) -> Json:
    name = f"extensions.transport_sockets.tls.v3.{side}TlsContext"
    versions = {"tls_minimum_protocol_version": "TLSv1_2", "tls_maximum_protocol_version": "TLSv1_3"}
    return xds.typed(name, common_tls_context=common | {"tls_params": versions}, **fields)


def _presenting(pairs: Iterable[KeyPair]) -> Json:
    certificates = [
        {"certificate_chain": {"inline_string": pair.certificate}, "private_key": {"inline_string": pair.key}}
        for pair in pairs
    ]
    return {"tls_certificates": certificates}


def _expecting(name: str, trusted: Json) -> Json:
    named = {"san_type": "IP_ADDRESS" if xds.is_address(name) else "DNS", "matcher": {"exact": name}}
    return {"validation_context": {"trusted_ca": trusted, "match_typed_subject_alt_names": [named]}}


def for_callers(pairs: list[KeyPair]) -> Json:
    """Return the context with which a gateway accepts its callers."""
    return _context("Downstream", _presenting(pairs) | {"alpn_protocols": ["h2", "http/1.1"]})


def for_gateways(edge: Identity) -> Json:
    """Return the context with which an edge accepts only its fleet's gateways."""
    expecting = _expecting(certified_name("gateway"), {"inline_string": edge.authorities})
    return _context("Downstream", _presenting([edge]) | expecting, require_client_certificate=True)


def to_edges(gateway: Identity) -> Json:
    """Return the context with which a gateway connects to its fleet's edges."""
    expecting = _expecting(certified_name("edge"), {"inline_string": gateway.authorities})
    return _context("Upstream", _presenting([gateway]) | expecting, sni=certified_name("edge"))


def to_outside(host: str, trust_file: str) -> Json:
    """Return the context with which a gateway connects to an outside backend. It presents no certificate."""
    return _context("Upstream", _expecting(host, {"filename": trust_file}), sni="" if xds.is_address(host) else host)
