"""Makes the chart's Secrets in the cluster, so that the chart itself renders the same each time."""

import secrets
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from paceline import kube
from paceline.kube import ApiError, Kube

_LIFE, _FOR_SLOW_CLOCKS = timedelta(days=3650), timedelta(days=1)
_LABELS = {"app.kubernetes.io/name": "paceline"}


async def ensure_secret(api: Kube, namespace: str, name: str, data: dict[str, str]) -> bool:
    """Whether it was missing. One that is there is never touched, or even read."""
    secret = {
        "metadata": {"name": name, "namespace": namespace, "labels": _LABELS},
        "type": "kubernetes.io/tls" if "tls.crt" in data else "Opaque",
        "stringData": data,
    }
    try:
        await api.create(kube.SECRETS, secret)
    except ApiError as error:
        if error.status != 409:
            raise
        return False
    return True


def new_key() -> dict[str, str]:
    return {"key": secrets.token_urlsafe(36)}


def new_certificate(host: str) -> dict[str, str]:
    """With a CA of its own, whose key is thrown away."""
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))

    def issued(name: str, to: ec.EllipticCurvePrivateKey, *more: x509.ExtensionType) -> str:
        now, public = datetime.now(UTC), to.public_key()
        validity = now - _FOR_SLOW_CLOCKS, now + _LIFE
        names = _name("paceline-ca"), _name(name)
        draft = x509.CertificateBuilder(*names, public, x509.random_serial_number(), *validity)
        for extension in (
            x509.BasicConstraints(ca=to is ca_key, path_length=None),
            x509.SubjectKeyIdentifier.from_public_key(public),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
            *more,
        ):
            draft = draft.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return draft.sign(ca_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()

    signs_only = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
    pem = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return {
        "ca.crt": issued("paceline-ca", ca_key, signs_only),
        "tls.crt": issued("paceline", key, x509.SubjectAlternativeName([x509.DNSName(host)])),
        "tls.key": key.private_bytes(*pem, serialization.NoEncryption()).decode(),
    }


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])
