"""Certificates for the local fleet. Each cluster has its own authority, so no credential works on another."""

import ipaddress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from earmark.files.atomic import write_atomically
from earmark.processes import LOOPBACK


@dataclass(frozen=True)
class Pki:
    """An authority, and one certificate that both serves on loopback and is an administrator."""

    folder: Path

    @property
    def authority(self) -> Path:
        return self.folder / "ca.crt"

    @property
    def certificate(self) -> Path:
        return self.folder / "admin.crt"

    @property
    def key(self) -> Path:
        return self.folder / "admin.key"

    @property
    def token_key(self) -> Path:
        return self.folder / "tokens.key"

    def ensure(self) -> "Pki":
        if self.authority.exists():
            return self
        signer, key = _new_key(), _new_key()
        issuer = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"earmark-{self.folder.name}"[:64])])
        admin = x509.Name(
            [
                x509.NameAttribute(NameOID.ORGANIZATION_NAME, "system:masters"),
                x509.NameAttribute(NameOID.COMMON_NAME, "admin"),
            ]
        )
        usages = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
        hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(LOOPBACK)), x509.DNSName("localhost")])
        write_atomically(self.key, _pem(key), durable=True)
        write_atomically(self.token_key, _pem(_new_key()), durable=True)
        write_atomically(self.certificate, _sign(admin, key, issuer, signer, usages, hosts), durable=True)
        # Last, since its presence says that the rest is there. Its key is thrown away.
        authority = _sign(issuer, signer, issuer, signer, x509.BasicConstraints(ca=True, path_length=0))
        write_atomically(self.authority, authority, durable=True)
        return self


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    form = serialization.PrivateFormat.TraditionalOpenSSL
    return key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption())


def _sign(
    subject: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    issuer: x509.Name,
    signer: ec.EllipticCurvePrivateKey,
    *extensions: x509.ExtensionType,
) -> bytes:
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer,
        subject,
        key.public_key(),
        x509.random_serial_number(),
        now - timedelta(days=1),
        now + timedelta(days=3650),
    )
    for each in extensions:
        builder = builder.add_extension(each, critical=isinstance(each, x509.BasicConstraints))
    return builder.sign(signer, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
