"""Certificates for mutual TLS between gateways and edges, and the authorities that sign them."""

import asyncio
import base64
from datetime import datetime, timedelta

import orjson
from cryptography import x509
from cryptography.x509.oid import ExtendedKeyUsageOID

from earmark import certificates
from earmark.api import labels
from earmark.api.route_table import Identity, ProxyRole, certified_name
from earmark.certificates import Pair, issued_at, parsed
from earmark.controllers.runtime.store import Store
from earmark.errors import EarmarkError
from earmark.kube import apis

AUTHORITIES = labels.SYSTEM_NAMESPACE, "earmark-authorities"
_LIFE, _RENEW_AFTER = timedelta(days=90), timedelta(days=30)
_AUTHORITY_LIFE, _SUCCEED_AFTER = timedelta(days=3650), timedelta(days=3000)
_TRUSTED_AFTER = timedelta(days=7)
"""A new authority signs nothing until every proxy has had the time to learn of it."""


def renewed_authorities(authorities: list[Pair], now: datetime) -> list[Pair]:
    """Oldest first."""
    valid = [each for each in authorities if now < parsed(each[0]).not_valid_after_utc]
    if valid and now - issued_at(valid[-1][0]) < _SUCCEED_AFTER:
        return valid
    return [*valid, certificates.issue(f"earmark {now:%Y-%m-%d %H:%M:%S.%f}", None, now, _AUTHORITY_LIFE)]


def renewed_identity(role: ProxyRole, current: Identity | None, authorities: list[Pair], now: datetime) -> Identity:
    """An edge's is good only for serving, so that one cluster cannot call another's edge."""
    signer = [authorities[0], *(each for each in authorities if now - issued_at(each[0]) >= _TRUSTED_AFTER)][-1]
    trusted = "".join(each for each, _ in authorities)
    is_signed = current and parsed(current.certificate).issuer == parsed(signer[0]).subject
    if current and is_signed and now - issued_at(current.certificate) < _RENEW_AFTER:
        return current.model_copy(update={"authorities": trusted})
    name = x509.SubjectAlternativeName([x509.DNSName(certified_name(role))])
    use = x509.ExtendedKeyUsage(
        [ExtendedKeyUsageOID.SERVER_AUTH if role == "edge" else ExtendedKeyUsageOID.CLIENT_AUTH]
    )
    certificate, key = certificates.issue(certified_name(role), signer, now, _LIFE, name, use)
    return Identity(certificate=certificate, key=key, authorities=trusted)


class Identities:
    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, asyncio.Lock()

    async def renewed(self, role: ProxyRole, current: Identity | None) -> Identity:
        now = self._store.clock.now()
        async with self._lock:
            secret = self._store.secrets.objects.get(AUTHORITIES)
            try:
                stored = [(a, b) for a, b in orjson.loads(base64.b64decode(secret["data"]["pairs"]))] if secret else []
                authorities = renewed_authorities(stored, now)
            except (KeyError, ValueError, TypeError, AttributeError):
                raise EarmarkError(
                    f"Secret {'/'.join(AUTHORITIES)} is damaged; delete it to have it made again"
                ) from None
            if authorities != stored:
                data = {"pairs": base64.b64encode(orjson.dumps(authorities)).decode()}
                self._store.secrets.remember(await self._store.client.apply(apis.SECRETS.new(AUTHORITIES, data=data)))
        return renewed_identity(role, current, authorities, now)
