"""TLS contexts for both ends."""

from __future__ import annotations

import ssl

from schedload._model.addresses import names_a_file
from schedload._model.errors import UsageError, reason_of


def client_context(tls_ca: str) -> ssl.SSLContext:
    try:
        if names_a_file(tls_ca):
            return ssl.create_default_context(cafile=tls_ca)
        return ssl.create_default_context(cadata=None if tls_ca == "system" else tls_ca)
    except (OSError, TypeError) as error:  # A TypeError is for text that is not ASCII.
        what = f"tls_ca {tls_ca}" if names_a_file(tls_ca) else "the certificate in tls_ca"
        why = reason_of(error)
        raise UsageError(f"cannot use {what}: {why}", cause="unreadable") from None


class ServerContext(ssl.SSLContext):
    # The one that it presents, as DER.
    certificate: bytes


def server_context(certificate: str, key: str) -> ServerContext:
    from cryptography.hazmat.primitives.serialization import Encoding
    from cryptography.x509 import load_pem_x509_certificate

    context = ServerContext(ssl.PROTOCOL_TLS_SERVER)
    context.num_tickets = 0  # No peer resumes a session, and tickets slow every handshake.
    try:
        context.load_cert_chain(certificate, key, password="")
        with open(certificate, "rb") as file:
            context.certificate = load_pem_x509_certificate(file.read()).public_bytes(Encoding.DER)
    except (OSError, ValueError) as error:
        why = reason_of(error)
        raise UsageError(f"cannot use tls_cert {certificate} with tls_key {key}: {why}") from None
    return context
