"""The last step of slsetup: checking that this machine works in its role."""

from __future__ import annotations

import http.client
import os
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

from schedload._chooser.primary import is_this_machine
from schedload._cli.doctor.choosers import Visit
from schedload._client.api import ChooserApi, configured_api
from schedload._client.blocking import block
from schedload._config import schema
from schedload._config.settings import SYSTEM_CONFIG_DIR, Connection, find_config
from schedload._model.addresses import format_address
from schedload._model.errors import Error, RefusedError, UnavailableError, UsageError
from schedload._setup import machine
from schedload._setup.installer import Step
from schedload._setup.roles import DAEMONS, USER
from schedload._system.files import ids_of
from schedload._web import settings as web_settings
from schedload_agent import _settings as reporter_settings

# Long enough for a reporter's first report, or for the election of a leader.
_PATIENCE_SECONDS = 15
_ANSWER_SECONDS = 3
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def _check_chooser(api: ChooserApi) -> None:
    """Another chooser may answer for the farm, so this one is asked alone too."""
    for address in api.choosers.connection.addresses:
        if is_this_machine(address[0]):
            visit = Visit(api, address)
            if not (visit.status or visit.is_follower):
                raise UnavailableError(visit.findings[-1].message)
    block(api.ping())


def _check_host(api: ChooserApi) -> None:
    values = schema.load(f"{SYSTEM_CONFIG_DIR}/reporter.yaml", reporter_settings.FILE)
    name = str(values.get("fields", {}).get("hostname") or socket.gethostname())
    rows = block(api.status())["hosts"]
    ages = [row["age"] for row in rows if row["hostname"].lower() == name.lower()]
    # A reporter that joined before this machine's reporter started is on another machine.
    if not any(age is not None and age <= machine.running_time("slreportd") for age in ages):
        raise UnavailableError(f"the chooser answers, but has not heard from this {name}")


def _fetch_front_page(settings: web_settings.Settings) -> None:
    address = _LOOPBACK_FOR.get(settings.host, settings.host), settings.port
    connection = http.client.HTTPConnection(*address, timeout=_ANSWER_SECONDS)
    if settings.tls_cert:
        # The certificate is for the name that browsers use. Nothing secret is sent.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(*address, timeout=_ANSWER_SECONDS, context=context)
    where = f"rweb at {format_address(address)}"
    try:
        with closing(connection):
            connection.request("GET", "/")
            status = connection.getresponse().status
    except (OSError, http.client.HTTPException) as error:
        raise UnavailableError(f"{where} does not answer: {error}") from None
    if status != http.HTTPStatus.OK:
        raise RefusedError(f"{where} answers with the status {status}")


def _check_web(api: ChooserApi) -> None:
    _fetch_front_page(web_settings.read_settings(find_config("web.yaml", SYSTEM_CONFIG_DIR)))
    block(api.ping())


def _check_voucher(api: ChooserApi) -> None:
    """Ask as the daemon's account, since root may have a personal token."""
    connection = api.choosers.connection
    vouched = Connection(connection.addresses, connection.token, connection.tls_ca)
    as_user, own_uid = ChooserApi(vouched, _ANSWER_SECONDS), os.geteuid()
    if own_uid == 0 and (ids := ids_of(USER)):
        vouched.user = USER
        os.seteuid(ids[0])
    try:
        welcome = block(as_user.ask("ping"))["welcome"]
    finally:
        os.seteuid(own_uid)
        block(as_user.close())
    if welcome["token"] != "shared":
        raise RefusedError(
            "a reporter vouches only for those who use a shared token in client.yaml"
        )
    if not welcome.get("vouched"):
        raise UnavailableError(
            "the chooser answers, but this machine's reporter does not vouch; if its token is new,"
            " run `slsetup chooser` on each chooser"
        )


_CHECKS: dict[str, tuple[str, Callable[[ChooserApi], object]]] = {
    "chooser": ("this chooser answers", _check_chooser),
    "host": ("the chooser has heard from this host", _check_host),
    "web": ("rweb and the chooser answer", _check_web),
    "client": ("the chooser answers", lambda api: block(api.ping())),
    "voucher": ("this machine's reporter vouches for its users", _check_voucher),
}


def _check_with_retries(role: str, api: ChooserApi) -> None:
    """A daemon that has just started gets some time to begin working."""
    daemon = DAEMONS[role]
    give_up_at = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            _CHECKS[role][1](api)
            return
        except Error as error:
            problem = f"the files are in place, but the check failed: {error}"
            if daemon is None:
                raise RefusedError(problem) from None
            if not isinstance(error, UnavailableError) or time.monotonic() > give_up_at:
                raise machine.with_log(daemon.name, problem) from None
        time.sleep(0.5)


def _run(role: str) -> None:
    # The daemons and other users do not have this shell's settings.
    for variable in ("SLCHOOSED_HOST", "SLCHOOSED_PORT", "SCHEDLOAD_TLS_CA"):
        os.environ.pop(variable, None)
    try:
        api = configured_api(None, None, SYSTEM_CONFIG_DIR, timeout=_ANSWER_SECONDS)
    except schema.ConfigError:
        raise
    except UsageError as error:  # For example, client.yaml names a token_file that root lacks.
        print(f"not checked: {error}")
        return
    # Nothing vouches for a relay. If root has a personal token, it may not use the shared one.
    api.choosers.connection.is_relay = True
    try:
        _check_with_retries(role, api)
    finally:
        block(api.close())


def check_step(role: str) -> Step:
    return Step(f"check that {_CHECKS[role][0]}", partial(_run, role))
