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
    """Return a new P-256 private key."""
    form = serialization.PrivateFormat.TraditionalOpenSSL
    key = ec.generate_private_key(ec.SECP256R1())
    return key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption()).decode()


def parsed(certificate: str) -> x509.Certificate:
    """Return the certificate that the PEM text holds."""
    return x509.load_pem_x509_certificate(certificate.encode())


def issued_at(certificate: str) -> datetime:
    """Return when `issue` made the certificate, whose validity starts earlier to allow for clock skew."""
    return parsed(certificate).not_valid_before_utc + _CLOCK_SKEW


def is_pair(certificate: str, key: str) -> bool:
    """Return whether both can be read, and the key belongs to the certificate."""
    try:
        return serialization.load_pem_private_key(key.encode(), None).public_key() == parsed(certificate).public_key()
    except (ValueError, TypeError):
        return False


def issue(
    name: str, signer: Pair | None, now: datetime, life: timedelta, *extensions: x509.ExtensionType, group: str = ""
) -> Pair:
    """Return a new certificate and its key. With no signer, the certificate is a self-signed authority."""
    key_pem = new_key()
    key = _load_key(key_pem)
    attributes = {NameOID.ORGANIZATION_NAME: group, NameOID.COMMON_NAME: name[:64]}
    subject = x509.Name([x509.NameAttribute(oid, value) for oid, value in attributes.items() if value])
    if signer:
        signer_certificate, signer_key = signer
        issuer, signing_key = parsed(signer_certificate).subject, _load_key(signer_key)
    else:
        issuer, signing_key = subject, key
        extensions = (x509.BasicConstraints(ca=True, path_length=0),)
    builder = x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), now - _CLOCK_SKEW, now + life
    )
    for extension in extensions:
        builder = builder.add_extension(extension, critical=not signer)
    certificate = builder.sign(signing_key, hashes.SHA256())
    return certificate.public_bytes(serialization.Encoding.PEM).decode(), key_pem


def _load_key(pem: str) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem.encode(), None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    return key
