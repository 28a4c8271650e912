"""TLS contexts for both ends."""

from __future__ import annotations

import ssl

from schedload._model.errors import UsageError


def client_context(tls_ca: str) -> ssl.SSLContext:
    """Trust the certificates in the file `tls_ca`, or the machine's own if it is `system`."""
    try:
        return ssl.create_default_context(cafile=None if tls_ca == "system" else tls_ca)
    except OSError as error:
        message = f"cannot use tls_ca {tls_ca}: {error.strerror}"
        raise UsageError(message, cause="unreadable") from None


def server_context(certificate: str, key: str) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.num_tickets = 0  # No peer resumes a session, and tickets slow every handshake.
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise UsageError(
            f"cannot use tls_cert {certificate} with tls_key {key}: {error.strerror}"
        ) from None
    return context
