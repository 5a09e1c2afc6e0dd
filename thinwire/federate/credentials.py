"""A federation's certificate authority, and the keys of its members."""

import ipaddress
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fl_app.federation.folders import AUTHORITY, AUTHORITY_KEY, CERTIFICATE, NODE_KEY, TLS_KEY
from thinwire_link.common.errors import InputError

_PEM = serialization.Encoding.PEM
_LIFE = timedelta(days=3653)
_BEGINNING = datetime(2000, 1, 1, tzinfo=UTC)
"""A device without a battery starts in the past, and should hear of its clock, not of TLS."""


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _write_secret(
    path: Path, key: ec.EllipticCurvePrivateKey, form: serialization.PrivateFormat
) -> None:
    path.touch(mode=0o600, exist_ok=False)
    path.write_bytes(key.private_bytes(_PEM, form, serialization.NoEncryption()))


def write_node_key(folder: Path) -> bytes:
    """Write the key by which Flower's own SuperLink knows a device, and return its public half."""
    _write_secret(folder / NODE_KEY, key := _new_key(), serialization.PrivateFormat.OpenSSH)
    return key.public_key().public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


class Authority:
    """Signs the members' certificates. Without a `certificate`, it makes its own."""

    def __init__(
        self, name: x509.Name, key: ec.EllipticCurvePrivateKey, certificate: bytes = b""
    ) -> None:
        self._key, self._name = key, name
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        self._certificate = certificate or self._signed(
            self._draft(self._name, self._key)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(usage, critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(self._key.public_key()), False)
        )

    @classmethod
    def create(cls, name: str, federation: Path) -> "Authority":
        """Return a new authority, and write its key into the federation's folder."""
        key = _new_key()
        _write_secret(federation / AUTHORITY_KEY, key, serialization.PrivateFormat.PKCS8)
        return cls(_named(name), key)

    @classmethod
    def read(cls, server: Path) -> "Authority":
        """Return the authority of a server's folder, whose key lies beside that folder."""
        if not (path := server.parent / AUTHORITY_KEY).exists():
            raise InputError(
                f"--add: {path} is missing, and only that key can sign a new device's certificate; "
                "put it back, or if the federation was made without one, make a new federation"
            )
        try:
            key = serialization.load_pem_private_key(path.read_bytes(), None)
            certificate = x509.load_pem_x509_certificate(data := (server / AUTHORITY).read_bytes())
            if not isinstance(key, ec.EllipticCurvePrivateKey):
                raise ValueError
            if key.public_key() != certificate.public_key():
                raise ValueError
        except (ValueError, TypeError):
            raise InputError(f"--add: {path} is not the key of {server / AUTHORITY}") from None
        return cls(certificate.subject, key, data)

    def _draft(
        self, subject: x509.Name, key: ec.EllipticCurvePrivateKey
    ) -> x509.CertificateBuilder:
        return x509.CertificateBuilder(
            issuer_name=self._name,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=_BEGINNING.replace(tzinfo=None),
            not_valid_after=(datetime.now(UTC) + _LIFE).replace(tzinfo=None),
        )

    def _signed(self, draft: x509.CertificateBuilder) -> bytes:
        return draft.sign(self._key, hashes.SHA256()).public_bytes(_PEM)

    def admit(self, folder: Path, name: str, hosts: Sequence[str]) -> None:
        """Write a member's key, its certificate for these host names, and the authority's."""
        key, issuer = _new_key(), self._key.public_key()
        uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        draft = (
            self._draft(_named(name), key)
            .add_extension(x509.SubjectAlternativeName(map(_host, dict.fromkeys(hosts))), False)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer), False)
        )
        _write_secret(folder / TLS_KEY, key, serialization.PrivateFormat.PKCS8)
        (folder / CERTIFICATE).write_bytes(self._signed(draft))
        (folder / AUTHORITY).write_bytes(self._certificate)


def _named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _host(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name.strip("[]")))
    except ValueError:
        return x509.DNSName(name)
