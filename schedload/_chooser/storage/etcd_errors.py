"""Saying why a call to etcd failed and what to do. Every client may be shown these words."""

from __future__ import annotations

import ssl
from typing import Any

import httpx

TOO_LARGE, NO_TOKEN, AUTH_IS_OFF = "too large", "no token", "auth is off"
DENIED, COMPACTED = "role", "compacted"

_RAISE_LIMITS = "raise etcd's --max-request-bytes or --max-txn-ops"
_LOG_IN = "set user and password_file under etcd; etcd takes no password in a URL"
# Words of etcd's, the kind of refusal, and what to do. Its codes do not tell these apart.
_REFUSALS = (
    ("database space exceeded", "full", "compact and defragment etcd, then disarm its alarm"),
    ("request is too large", TOO_LARGE, _RAISE_LIMITS),
    ("message larger than max", TOO_LARGE, _RAISE_LIMITS),
    ("too many operations", TOO_LARGE, _RAISE_LIMITS),
    ("user name is empty", NO_TOKEN, _LOG_IN),
    ("invalid auth token", NO_TOKEN, _LOG_IN),
    ("revision of auth store is old", NO_TOKEN, _LOG_IN),
    ("revision in header is old", NO_TOKEN, _LOG_IN),
    ("authentication is not enabled", AUTH_IS_OFF, ""),
    ("authentication failed", "password", "check user and password_file under etcd"),
    ("permission denied", DENIED, "give the user's role readwrite on the prefix"),
    ("revision has been compacted", COMPACTED, "try again"),
    ("corrupt cluster", "corrupt", "restore the member that `etcdctl alarm list` names"),
)  # fmt: skip
_USE_HTTPS = "if it speaks TLS, write https://"
_NOT_ETCD = "this is not etcd's answer; check the endpoint and any proxy"
# For answers that are not etcd's JSON: their words, or else their status.
_ADVICE_BY_WORDS = {
    "CommonName": "with authentication on, etcd takes only a cert that has no CommonName",
    "HTTPS": _USE_HTTPS,
}
_ADVICE_BY_STATUS = {
    401: "check the user and password in the endpoint",
    404: "run etcd 3.4 or later with --enable-grpc-gateway, and name its client port",
    413: "raise the proxy's limit on the size of a request",
}


class EtcdError(Exception):
    """No endpoint answered as it should. It `is_lasting` if trying again is unlikely to help."""

    def __init__(self, message: str, kind: str = "", *, is_lasting: bool = False) -> None:
        super().__init__(message)
        self.kind, self.is_lasting = kind, is_lasting


def answer_of(url: str, response: httpx.Response) -> dict[str, Any]:
    """Only etcd's own message is quoted, since a proxy's page may repeat the request's secrets."""
    try:
        answer = response.json()
    except ValueError:
        answer = None
    if not isinstance(answer, dict):
        answer = {}
    if response.is_success and ("header" in answer or "result" in answer):
        return answer
    status = response.status_code
    where = f"{url}: HTTP {status}"
    # A stream, such as a lease's renewal, nests its error.
    error = answer["error"] if isinstance(answer.get("error"), dict) else answer
    if "code" in error or "grpc_code" in error:
        message = str(error.get("message") or error.get("error"))[:200]
        for words, kind, advice in _REFUSALS:
            if words in message:
                raise EtcdError(f"{where}, {message}; {advice}", kind, is_lasting=True)
        if message != "Not Found":
            raise EtcdError(f"{where}, {message}")
    advice = _ADVICE_BY_STATUS.get(status, _NOT_ETCD)
    if status == 400:
        found = (its for words, its in _ADVICE_BY_WORDS.items() if words in response.text)
        advice = next(found, advice)
    raise EtcdError(
        f"{where} {httpx.codes.get_reason_phrase(status)}; {advice}",
        TOO_LARGE if status == 413 else "",
        is_lasting=response.is_client_error and status not in (408, 429),
    )


def _first_cause(error: BaseException) -> BaseException:
    """httpx's own error often has no text."""
    while not isinstance(error, ssl.SSLError) and (inner := error.__cause__ or error.__context__):
        error = inner.exceptions[0] if isinstance(inner, ExceptionGroup) else inner
    return error


def _has_connected(cause: BaseException) -> bool:
    return isinstance(cause, ssl.SSLError | ConnectionResetError) or not isinstance(cause, OSError)


def unanswered(url: str, error: Exception) -> EtcdError:
    cause = _first_cause(error)
    if isinstance(error, httpx.TimeoutException):
        why = "no answer in time; check that etcd runs and has a quorum"
    elif isinstance(cause, ssl.SSLCertVerificationError):
        why = f"its TLS certificate is not trusted: {cause.verify_message}; check ca under etcd"
    elif isinstance(error, httpx.ConnectError) and not _has_connected(cause):
        why = f"cannot connect: {cause}; check the endpoint, and that etcd runs"
    elif url.startswith("http:"):
        why = f"it hung up with no answer; {_USE_HTTPS}"
    elif isinstance(error, httpx.ConnectError) and "ALERT" not in str(cause):
        why = "the TLS handshake failed; if it does not speak TLS, write http://"
    else:
        why = "it hung up with no answer; if it wants a TLS client certificate, check cert and key"
    return EtcdError(f"{url}: {why}")
