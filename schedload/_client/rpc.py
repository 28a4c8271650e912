"""One connection to one chooser."""

from __future__ import annotations

import errno
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from schedload._client import steps
from schedload._client.vouching import ticket_for
from schedload._model.addresses import Address, format_address
from schedload._model.errors import AuthError, Error, ProtocolError, error_from_frame
from schedload._wire import MAX_ANSWER, Decoder, Message, check_revision, encode

if TYPE_CHECKING:
    import ssl

    from schedload._model.messages import Hello, Waiting, Welcome


OnWaiting = Callable[["Waiting"], None]
# Given a chooser's challenge and its certificate, it returns the ticket.
Vouch = Callable[[Message, bytes], Awaitable[Message]]

# How long a chooser has to say what became of a request that is withdrawn.
_WITHDRAWING_SECONDS = 1


# The causes that tell apart the failures to connect. The last two are errors of name lookup.
_CAUSES = {
    errno.ECONNREFUSED: "connection_refused",
    socket.EAI_NONAME: "unknown_name",
    socket.EAI_AGAIN: "name_lookup",
}
# By OpenSSL's number for each failure to verify a certificate.
_CERTIFICATE_CAUSES = {
    9: "certificate_early",
    10: "certificate_expired",
    62: "certificate_name",
    64: "certificate_name",
    92: "certificate_key_usage",
}
# OpenSSL's reasons when the peer answers in the clear.
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")


class ChooserUnreachable(Error):
    """This chooser did not answer. Another may, or this one later."""


def _unreachable(error: OSError | ProtocolError) -> ChooserUnreachable:
    if isinstance(error, TimeoutError):
        return ChooserUnreachable("it did not answer in time", cause="timed_out")
    if isinstance(error, OSError) and error.strerror:
        return ChooserUnreachable(error.strerror, cause=_CAUSES.get(error.errno or 0, ""))
    return ChooserUnreachable(str(error))


def _check_tls_failure(error: OSError, host: str) -> None:
    """Raise an AuthError if TLS settings are the cause."""
    import ssl

    if isinstance(error, ssl.SSLCertVerificationError):
        raise AuthError(
            f"the certificate of {host} is not trusted: {error.verify_message}; check tls_ca",
            cause=_CERTIFICATE_CAUSES.get(error.verify_code, "certificate_untrusted"),
        ) from None
    if isinstance(error, ssl.SSLError) and error.reason in _NOT_TLS:
        message = f"the chooser on {host} does not speak TLS, and tls_ca is set"
        raise AuthError(message, cause="tls_absent") from None


class Channel:
    """One caller uses it at a time. Close it if a call raises or is interrupted."""

    __slots__ = ("address", "welcome", "_socket", "_decoder")

    def __init__(self, address: Address, connection: socket.socket) -> None:
        self.address = address
        self._socket = connection
        self._decoder = Decoder(MAX_ANSWER)

    @classmethod
    async def open(
        cls,
        address: Address,
        hello: Hello,
        tls: ssl.SSLContext | None,
        timeout: float,
        vouch: Vouch = ticket_for,
    ) -> Channel:
        try:
            channel = cls(address, await steps.connect(address, tls, timeout))
        except OSError as error:
            if tls:
                _check_tls_failure(error, address[0])
            raise _unreachable(error) from None
        try:
            await channel._greet(hello, timeout, vouch)
        except BaseException:
            channel.close()
            raise
        return channel

    async def _greet(self, hello: Hello, timeout: float, vouch: Vouch) -> None:
        answer = await self.ask(hello, timeout)
        if answer["op"] == "challenge":
            read_certificate = getattr(self._socket, "getpeercert", None)
            certificate = read_certificate(binary_form=True) if read_certificate else b""
            answer = await self.ask(await vouch(answer, certificate), timeout)
        if answer.get("code") in ("auth", "usage"):
            raise error_from_frame(answer)
        if answer["op"] != "welcome":
            message = str(answer.get("message", "it is not a chooser"))
            raise ChooserUnreachable(message, cause=answer.get("cause", ""))
        check_revision(answer, format_address(self.address))
        self.welcome: Welcome = answer

    def certificate_expiry(self) -> float | None:
        """Seconds since 1970, or None without TLS."""
        import ssl

        if not isinstance(self._socket, ssl.SSLSocket):
            return None
        return ssl.cert_time_to_seconds(str((self._socket.getpeercert() or {})["notAfter"]))

    async def ask(
        self,
        request: Mapping[str, object] | None,
        timeout: float,
        on_waiting: Callable[[Waiting], Awaitable[None]] | None = None,
    ) -> Any:
        """Return the answer, which may be an error frame, with any listing under `rows`.

        With no request, go on reading the answer to the last.
        """
        data, decoder = encode(request) if request else b"", self._decoder
        rows: list[Any] = []
        patience = timeout
        while True:
            try:
                frame: Any = None if data else decoder.next_message()
                while frame is None:
                    received, data = await steps.exchange(self._socket, data, patience), b""
                    if not received:
                        raise ChooserUnreachable("it closed the connection")
                    frame = decoder.next_message(received)
            except (OSError, ProtocolError) as error:
                raise _unreachable(error) from None
            op = frame["op"]
            if op == "rows":
                rows += frame["rows"]
            elif op == "waiting":
                patience = timeout + frame["next"] if request else timeout
                if on_waiting:
                    await on_waiting(frame)
            elif op == "error" and frame.get("cause") == "reporter_away":
                raise ChooserUnreachable(frame["message"], cause="reporter_away")
            elif op == "error" and frame["code"] in ("not_leader", "protocol"):
                fields = frame.get("fields", {})
                raise ChooserUnreachable(frame["message"], cause=frame["code"], **fields)
            else:
                frame["rows"] = rows
                return frame

    async def withdraw(self) -> Any:
        """Give up the current request, and return its grant if that was already on the way.

        A chooser takes a waiter out of the queue before it hangs up in turn.
        """
        self._shut(socket.SHUT_WR)
        try:
            answer = await self.ask(None, _WITHDRAWING_SECONDS)
        except ChooserUnreachable:
            return None
        return answer if answer["op"] == "ok" else None

    async def wait_idle(self, seconds: float) -> None:
        """Wait, but raise ChooserUnreachable at once if the chooser hangs up."""
        try:
            await steps.exchange(self._socket, b"", seconds)
        except TimeoutError:
            return
        except OSError as error:
            raise _unreachable(error) from None
        raise ChooserUnreachable("it closed the connection")

    async def send_last(self, message: Message) -> None:
        """Send something that needs no answer, if that can be done at once, and close."""
        with self._socket, suppress(OSError):
            await steps.exchange(self._socket, encode(message), 0)

    def _shut(self, how: int) -> None:
        with suppress(OSError):
            socket.socket.shutdown(self._socket, how)  # SSLSocket.shutdown would turn TLS off.

    def interrupt(self) -> None:
        """From another thread or task: make a call in progress fail."""
        self._shut(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()
