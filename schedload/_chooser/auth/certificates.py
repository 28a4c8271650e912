"""Making the farm's own TLS certificate, and trying a site's."""

from __future__ import annotations

import datetime
import ipaddress
import ssl
from contextlib import suppress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from schedload._system import tls

# Every host pins this one certificate, so its expiry would stop the farm for no gain.
VALID_YEARS = 30


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def make_certificate(hosts: list[str]) -> tuple[bytes, bytes]:
    """A self-signed certificate for these names and for loopback, and its key, both as PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "schedload chooser")])
    names = dict.fromkeys([*hosts, "localhost", "127.0.0.1", "::1"])
    now = datetime.datetime.now(datetime.UTC)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=365 * VALID_YEARS))
        .add_extension(x509.SubjectAlternativeName(map(_alternative_name, names)), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    return certificate.public_bytes(serialization.Encoding.PEM), key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _rejection(client: ssl.SSLContext, server: ssl.SSLContext, host: str) -> str | None:
    """Shake hands in memory, as far as the client's check of the certificate."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    asking = client.wrap_bio(down, up, server_hostname=host)
    answering = server.wrap_bio(up, down, server_side=True)
    try:
        for side in (asking, answering) * 3:
            with suppress(ssl.SSLWantReadError):
                side.do_handshake()
    except ssl.SSLError as error:
        return getattr(error, "verify_message", None) or error.reason
    return None


def trust_warning(certificate: str, key: str, tls_ca: str, hosts: list[str]) -> str | None:
    """Why some clients would reject this certificate, if any would."""
    server, client = tls.server_context(certificate, key), tls.client_context(tls_ca)
    # Python 3.13 is the first to check strictly.
    for flags, who in (
        (client.verify_flags & ~ssl.VERIFY_X509_STRICT, "clients"),
        (client.verify_flags | ssl.VERIFY_X509_STRICT, "clients on Python 3.13 and newer"),
    ):
        client.verify_flags = ssl.VerifyFlags(flags)
        for host in hosts:
            if reason := _rejection(client, server, host):
                return (
                    f"{who} will reject the certificate of {host}: {reason}. Have it and its"
                    " authority's made again, or leave out --cert, --key and --ca"
                )
    return None
