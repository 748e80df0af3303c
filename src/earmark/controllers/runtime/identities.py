"""Certificates for mutual TLS between gateways and edges, and the authorities that sign them."""

import asyncio
import base64
from datetime import datetime, timedelta

import orjson
from cryptography import x509
from cryptography.x509.oid import ExtendedKeyUsageOID

from earmark import certificates
from earmark.api import labels
from earmark.api.base import Json
from earmark.api.route_table import Identity, ProxyRole, certified_name
from earmark.certificates import Pair, issued_at, parsed
from earmark.controllers.runtime.store import Store
from earmark.errors import EarmarkError
from earmark.kube import apis

AUTHORITIES = labels.SYSTEM_NAMESPACE, "earmark-authorities"
"""The key of the Secret that holds the authorities."""

_IDENTITY_LIFE = timedelta(days=90)
_RENEW_IDENTITY_AFTER = timedelta(days=30)
_AUTHORITY_LIFE = timedelta(days=3650)
_RENEW_AUTHORITY_AFTER = timedelta(days=3000)
_SIGNS_AFTER = timedelta(days=7)
"""A new authority signs nothing until every proxy has had the time to learn of it."""


def renewed_authorities(authorities: list[Pair], now: datetime) -> list[Pair]:
    """Return the authorities that are still valid, oldest first, with a new one added if the newest is old."""
    valid = [(certificate, key) for certificate, key in authorities if now < parsed(certificate).not_valid_after_utc]
    if valid:
        newest_certificate, _ = valid[-1]
        if now - issued_at(newest_certificate) < _RENEW_AUTHORITY_AFTER:
            return valid
    return [*valid, certificates.issue(f"earmark {now:%Y-%m-%d %H:%M:%S.%f}", None, now, _AUTHORITY_LIFE)]


def renewed_identity(role: ProxyRole, current: Identity | None, authorities: list[Pair], now: datetime) -> Identity:
    """Return a proxy's identity, with a new certificate if the current one is old or is from another authority.

    An edge's certificate is good only for serving, so that one cluster cannot call another's edge.
    """
    established = [
        (certificate, key) for certificate, key in authorities if now - issued_at(certificate) >= _SIGNS_AFTER
    ]
    signer = established[-1] if established else authorities[0]
    trusted = "".join(certificate for certificate, _ in authorities)
    if current:
        is_from_signer = parsed(current.certificate).issuer == parsed(signer[0]).subject
        if is_from_signer and now - issued_at(current.certificate) < _RENEW_IDENTITY_AFTER:
            return current.model_copy(update={"authorities": trusted})
    name = certified_name(role)
    purpose = ExtendedKeyUsageOID.SERVER_AUTH if role == "edge" else ExtendedKeyUsageOID.CLIENT_AUTH
    extensions = x509.SubjectAlternativeName([x509.DNSName(name)]), x509.ExtendedKeyUsage([purpose])
    certificate, key = certificates.issue(name, signer, now, _IDENTITY_LIFE, *extensions)
    return Identity(certificate=certificate, key=key, authorities=trusted)


def _authorities_in(secret: Json | None) -> list[Pair]:
    if secret is None:
        return []
    return [(certificate, key) for certificate, key in orjson.loads(base64.b64decode(secret["data"]["pairs"]))]


class Identities:
    """Issues the proxies' identities from authorities that it keeps in a Secret on the control plane."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = asyncio.Lock()
        """Without it, two callers could each make a first authority."""

    async def renewed(self, role: ProxyRole, current: Identity | None) -> Identity:
        """Return the identity that a proxy should have now, renewing the stored authorities first if that is due."""
        now = self._store.clock.now()
        async with self._lock:
            try:
                stored = _authorities_in(self._store.secrets.objects.get(AUTHORITIES))
                authorities = renewed_authorities(stored, now)
            except (KeyError, ValueError, TypeError, AttributeError):
                message = f"Secret {'/'.join(AUTHORITIES)} is damaged; delete it to have it made again"
                raise EarmarkError(message) from None
            if authorities != stored:
                data = {"pairs": base64.b64encode(orjson.dumps(authorities)).decode()}
                self._store.secrets.remember(await self._store.client.apply(apis.SECRETS.new(AUTHORITIES, data=data)))
        return renewed_identity(role, current, authorities, now)
