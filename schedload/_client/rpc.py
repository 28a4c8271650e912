"""One blocking connection to one chooser."""

from __future__ import annotations

import os
import socket

from schedload._model import keywords
from schedload._model.errors import AuthError, ProtocolError, error_from_frame
from schedload._wire import MAX_ANSWER, Decoder, encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    import ssl
    from collections.abc import Callable, Mapping
    from typing import Any

    from schedload._model.addresses import Address
    from schedload._model.messages import Hello, Waiting, Welcome
    from schedload._wire import Message

    OnWaiting = Callable[[Waiting], None]


class ChooserUnreachable(Exception):
    """This chooser did not answer. Another may, or this one later."""

    def __init__(self, reason: str, *, timed_out: bool = False, is_transient: bool = False) -> None:
        super().__init__(reason)
        self.timed_out = timed_out
        # Whether the cause is expected to end soon, as an election does.
        self.is_transient = is_transient


def _unreachable(error: OSError | ProtocolError) -> ChooserUnreachable:
    if isinstance(error, TimeoutError):
        return ChooserUnreachable("it did not answer in time", timed_out=True)
    return ChooserUnreachable(getattr(error, "strerror", None) or str(error))


def _secured(plain: socket.socket, tls: ssl.SSLContext, host: str) -> socket.socket:
    import ssl

    try:
        return tls.wrap_socket(plain, server_hostname=host.encode())
    except ssl.SSLCertVerificationError as error:
        raise AuthError(
            f"the certificate of {host} is not trusted: {error.verify_message}; check tls_ca"
        ) from None
    except ssl.SSLError as error:
        if error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            raise AuthError(
                f"the chooser on {host} does not speak TLS, and tls_ca is set"
            ) from None
        raise


class Channel:
    """One thread uses it at a time. Close it if a call raises or is interrupted."""

    __slots__ = ("address", "welcome", "_unknown_keywords", "_socket", "_decoder", "_timeout")

    def __init__(
        self, address: Address, hello: Hello, tls: ssl.SSLContext | None, timeout: float
    ) -> None:
        self.address = address
        self._decoder = Decoder(MAX_ANSWER)
        self._timeout = timeout
        host, port = address
        try:
            # Passing the name as bytes, here and to TLS, avoids importing the idna codec.
            self._socket = socket.create_connection((host.encode(), port), timeout)  # type: ignore[arg-type]
        except OSError as error:
            raise _unreachable(error) from None
        try:
            self._greet(hello, tls)
        except BaseException:
            self.close()
            raise

    def _greet(self, hello: Hello, tls: ssl.SSLContext | None) -> None:
        try:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if tls:
                self._socket = _secured(self._socket, tls, self.address[0])
        except OSError as error:
            raise _unreachable(error) from None
        answer = self.ask(hello, self._timeout)
        if answer.get("code") in ("auth", "usage"):
            raise error_from_frame(answer)
        if answer["op"] != "welcome":
            raise ChooserUnreachable(str(answer.get("message", "it is not a chooser")))
        self.welcome: Welcome = answer
        self._unknown_keywords = set(keywords.ADDED).difference(answer.get("keywords", ()))

    def shortcoming(self, request: Message) -> str | None:
        """What of the request this chooser is too old for, if anything."""
        op = request["op"]
        if op in keywords.ADDED_OPERATIONS and op not in self.welcome.get("operations", ()):
            return f"it cannot {keywords.ADDED_OPERATIONS[op]}"
        for name in self._unknown_keywords:
            if any(given.get(name) is not None for given in (request, *request.get("parts", ()))):
                if name == "hosts":
                    return "it cannot take a list of hosts"
                return f"it does not know the keyword {name}, and would ignore it"
        return None

    def certificate_expiry(self) -> float | None:
        """Seconds since 1970, or None without TLS."""
        import ssl

        if not isinstance(self._socket, ssl.SSLSocket):
            return None
        return ssl.cert_time_to_seconds(str((self._socket.getpeercert() or {})["notAfter"]))

    def _set_timeout(self, seconds: float) -> None:
        self._timeout = seconds
        self._socket.settimeout(seconds)

    def ask(
        self, request: Mapping[str, object], timeout: float, on_waiting: OnWaiting | None = None
    ) -> Any:
        """Return the answer, which may be an error frame, with any listing under `rows`."""
        data, decoder, connection = encode(request), self._decoder, self._socket
        rows: list[Any] = []
        try:
            if timeout != self._timeout:
                self._set_timeout(timeout)
            if type(connection) is socket.socket:
                # `sendall` would poll first, though a socket is never full between requests.
                data = data[os.write(connection.fileno(), data) :]
            if data:
                connection.sendall(data)
            while True:
                received = connection.recv(65536)
                if not received:
                    raise ChooserUnreachable("it closed the connection")
                frame = decoder.next_message(received)
                while frame is not None:
                    op = frame["op"]
                    if op == "rows":
                        rows += frame["rows"]
                    elif op == "waiting":
                        self._set_timeout(timeout + frame["next"])
                        if on_waiting:
                            on_waiting(frame)  # type: ignore[arg-type]
                    elif op == "error" and frame["code"] in ("not_leader", "protocol"):
                        raise ChooserUnreachable(
                            frame["message"], is_transient=frame["code"] == "not_leader"
                        )
                    else:
                        frame["rows"] = rows
                        return frame
                    frame = decoder.next_message()
        except (OSError, ProtocolError) as error:
            raise _unreachable(error) from None

    def wait_idle(self, seconds: float) -> None:
        """Wait, but raise ChooserUnreachable at once if the chooser hangs up."""
        try:
            self._set_timeout(seconds)
            self._socket.recv(1)
        except TimeoutError:
            return
        except OSError as error:
            raise _unreachable(error) from None
        raise ChooserUnreachable("it closed the connection")

    def send_last(self, message: Message) -> None:
        """Send something that needs no answer, if that can be done at once, and close."""
        try:
            self._socket.settimeout(0)
            self._socket.send(encode(message))
        except OSError:
            pass
        self.close()

    def interrupt(self) -> None:
        """From another thread: make a call in progress fail."""
        try:
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
        except OSError:
            pass

    def close(self) -> None:
        self._socket.close()
