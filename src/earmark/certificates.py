"""Keys and X.509 certificates, as PEM text."""

from datetime import datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

Pair = tuple[str, str]
"""A certificate and its key."""

_CLOCK_SKEW = timedelta(days=1)


def new_key() -> str:
    form = serialization.PrivateFormat.TraditionalOpenSSL
    key = ec.generate_private_key(ec.SECP256R1())
    return key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption()).decode()


def parsed(certificate: str) -> x509.Certificate:
    return x509.load_pem_x509_certificate(certificate.encode())


def issued_at(certificate: str) -> datetime:
    return parsed(certificate).not_valid_before_utc + _CLOCK_SKEW


def is_pair(certificate: str, key: str) -> bool:
    try:
        return serialization.load_pem_private_key(key.encode(), None).public_key() == parsed(certificate).public_key()
    except (ValueError, TypeError):
        return False


def issue(
    name: str, signer: Pair | None, now: datetime, life: timedelta, *extensions: x509.ExtensionType, group: str = ""
) -> Pair:
    """With no signer, it is an authority."""
    pem = new_key()
    key, signing = (
        serialization.load_pem_private_key(each.encode(), None) for each in (pem, signer[1] if signer else pem)
    )
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    assert isinstance(signing, ec.EllipticCurvePrivateKey)
    parts = {NameOID.ORGANIZATION_NAME: group, NameOID.COMMON_NAME: name[:64]}
    subject = x509.Name([x509.NameAttribute(kind, each) for kind, each in parts.items() if each])
    issuer = parsed(signer[0]).subject if signer else subject
    builder = x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), now - _CLOCK_SKEW, now + life
    )
    for each in extensions if signer else [x509.BasicConstraints(ca=True, path_length=0)]:
        builder = builder.add_extension(each, critical=not signer)
    return builder.sign(signing, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode(), pem
