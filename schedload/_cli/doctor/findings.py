"""Everything that `doctor` can say: a row for each code, with its words and its advice."""

from __future__ import annotations

import time
from collections.abc import Iterable
from string import Formatter
from typing import Any, NamedTuple

from schedload._model.errors import without_secrets
from schedload._model.text import counted
from schedload._model.units import format_duration, format_size

# Broken: something that is meant to work does not. A warning: it works, but needs looking after.
OK, WARNING, BROKEN = "ok", "warning", "broken"

_ITS_LOG = "`journalctl -u slreportd` there"
_MEND_ETCD = "see `Access to etcd` and `When etcd is full` in docs/storage.md"
_LOG_IN = "run `rschedule login HOST` again"
_SAME_TOKENS = "each chooser needs the same tokens.json"
_REPORTER_TOKEN = (
    "put the farm's token in its reporter.yaml, as `slsetup host` does if that is unedited; "
    + _SAME_TOKENS
)

# Each group has a level, a check and a message, and then the advice for each of its codes.
_GROUPS: list[tuple[str, str, str, dict[str, str | None]]] = [
    (OK, "config", "{origin}", {"config_read": None}),
    (WARNING, "config", "your own client.yaml names no chooser", {
        "config_hidden": "copy dhost and tls_ca into it; `slcreds add --output` writes a whole"
        " file",
    }),
    (BROKEN, "config", "{why}", {
        "config_invalid": "correct that",
        "config_unreadable": "correct the path, or get the right to read it",
    }),

    (OK, "chooser", "{chooser} answers, and runs {release}", {"chooser_answers": None}),
    (BROKEN, "chooser", "{chooser} does not answer: {why}", {
        "chooser_unreachable": "check dhost, the port and the network",
        "chooser_connection_refused": "check its port, and `systemctl status slchoosed` there",
        "chooser_timed_out": "check that the machine is up, that no firewall drops this port,"
        " and that slchoosed is not frozen",
        "chooser_unknown_name": "correct the name in dhost",
        "chooser_name_lookup": "correct the name in dhost, or this machine's DNS",
        "chooser_connection_limit": "raise max_connections in its chooser.yaml",
    }),
    (BROKEN, "chooser", "{chooser} gives an error: {why}", {"chooser_error": "read its log"}),
    (BROKEN, "chooser", "none that answers is the leader", {
        "no_leader": "list every chooser in dhost; in an election, try again in a few seconds",
    }),
    (OK, "primary", "{chooser} is the primary", {"is_primary": None}),
    (OK, "primary", "{chooser} says: {why}", {"is_standby": None}),
    (BROKEN, "primary", "none that answers is the primary, so none grants GPUs, counters or"
     " bookings", {
        "no_primary": "start the primary, or name one of these as `primary` in every chooser.yaml;"
        " see `Promoting a standby` in docs/operations.md",
    }),
    (BROKEN, "primary", "{choosers} each grant GPUs and counters, so one may be given twice", {
        "two_primaries": "give every chooser.yaml the same `primary`, or the same `etcd`",
    }),
    (BROKEN, "version", "{why}", {"chooser_too_old": "upgrade slchoosed there"}),
    (WARNING, "version", "{chooser} differs from this, {release}", {
        "chooser_release": "upgrade the older one",
    }),
    (WARNING, "clock", "{chooser} has a clock that is {ahead:offset} this machine's", {
        "chooser_clock": "run chrony or another NTP client on both",
    }),

    (OK, "certificate", "{chooser} is trusted until {until:date}", {"certificate_trusted": None}),
    (WARNING, "certificate", "{chooser} is trusted until {until:date}", {
        "certificate_expiring": "renew it, and reload slchoosed",
    }),
    (WARNING, "certificate", "{chooser} is reached without TLS", {
        "tls_unused": "unless you trust the whole network, make credentials with `slcreds init`",
    }),
    (BROKEN, "certificate", "{chooser} cannot be used: {why}", {
        "certificate_untrusted": "point tls_ca at this farm's ca.crt",
        "certificate_name": "name it in dhost as its certificate does, or make one that has this"
        " name",
        "certificate_expired": "check this machine's clock; then renew the certificate, and reload"
        " slchoosed",
        "certificate_early": "check this machine's clock",
        "certificate_key_usage": "have the site's authority made again with keyUsage",
        "tls_absent": "give the chooser its credentials with slsetup, or remove tls_ca",
        "tls_needed": "install the farm's client.yaml and ca.crt, with `slsetup client`",
    }),
    (WARNING, "certificate", "a reporter or a client could not connect to {chooser}: {why}", {
        "peer_tls": "install the farm's files there with slsetup",
    }),

    (OK, "token", "{chooser} accepts the token", {"token_accepted": None}),
    (OK, "token", "{chooser} needs no token", {"token_not_needed": None}),
    (OK, "identity", "{chooser} knows you as {user}", {"user_proved": None}),
    (WARNING, "identity", "{chooser} lets you only look and make plain picks", {
        "user_unproved": "run `rschedule login HOST`, where HOST is one of the farm's machines",
    }),
    (BROKEN, "identity", "this machine's reporter does not answer, so nothing vouches for you", {
        "reporter_away": "read `journalctl -u slreportd`, and start it",
    }),
    (WARNING, "identity", "your login ends on {until:date}", {"login_expiring": _LOG_IN}),
    (WARNING, "identity", "{chooser} believes any name that is stated with a shared token", {
        "names_trusted": "once every host is upgraded, remove trust_stated_names from chooser.yaml",
    }),
    (BROKEN, "token", "{chooser} refuses us: {why}", {
        "token_unknown": f"get a new token with `slcreds add`; {_SAME_TOKENS}",
        "token_personal": "use your own client.yaml, which `slcreds add --output` writes",
        "ticket_refused": "install this farm's client.yaml and reporter.yaml, with `slsetup`",
        "login_unknown": _LOG_IN,
        "login_expired": _LOG_IN,
        "login_revoked": _LOG_IN,
        "token_role": "use client.yaml, not the reporter's file",
        "token_missing": "install the farm's client.yaml, or put your token in its token_file",
    }),

    (OK, "store", "{chooser} stands by: {why}", {"standing_by": None}),
    (BROKEN, "store", "{chooser} cannot lead: {why}", {"cannot_lead": _MEND_ETCD}),
    (BROKEN, "store", "{chooser} says: {why}", {
        "file_fails": "make room in its state directory, or mend the file named",
        "etcd_fails": _MEND_ETCD,
    }),
    (WARNING, "store", "{chooser} says: {why}", {
        "store_ignored": "move that file away; to use it instead, see `Moving to etcd` in"
        " docs/storage.md",
        "etcd_uncompacted": "set `compact: true` under etcd in chooser.yaml, or run etcd with"
        " --auto-compaction-retention=1h",
    }),
    (BROKEN, "sensor", "{chooser} says: {why}", {
        "counter_unread": "mend the sensor that gives its free_field",
    }),
    (OK, "store", "{chooser} says that {store} holds {used:size}", {"store_size": None}),
    (OK, "store", "{chooser} says that {store} is {share:.0%} full, of {limit:size}", {
        "store_has_room": None,
    }),
    (WARNING, "store", "{chooser} says that {store} is {share:.0%} full, of {limit:size}", {
        "disk_filling": "make room on it",
        "etcd_filling": "compact and defragment it; see `When etcd is full` in docs/storage.md",
    }),

    (OK, "hosts", "{chooser} hears from {count:hosts}", {"hosts_report": None}),
    (BROKEN, "hosts", "{chooser} hears from no host", {"no_hosts": "run `slsetup host` on each"}),
    (BROKEN, "hosts", "slow: the reporter is connected, but silent", {
        "host_slow": f"see whether the host is frozen or cut off, and read {_ITS_LOG}",
    }),
    (WARNING, "hosts", "gone: the reporter is not connected", {
        "host_gone": f"if the host should be up, read {_ITS_LOG}; if not, drain or forget it",
    }),
    (WARNING, "hosts", "not reporting to {chooser}", {
        "host_unheard": "list every chooser in the dhost of reporter.yaml",
    }),
    (BROKEN, "hosts", "refused by {chooser}: {why}", {
        "refused_other": f"read {_ITS_LOG}",
        "refused_name_in_use": "give each host its own name, or stop the second reporter",
        "refused_name_bound": "a reinstalled host has a new secret: if this one was, run"
        " `rschedule forget --host HOST` as an administrator, and it joins within 30 s. If not,"
        " another machine is using its name",
        "refused_account": "run it as root or as the chooser's account, or make credentials",
        "refused_token": _REPORTER_TOKEN,
        "refused_connection_limit": "raise max_connections in chooser.yaml",
    }),
    (WARNING, "version", "the reporter is {reporter}, and the chooser {release}", {
        "host_release": "upgrade the older one",
    }),
    (BROKEN, "pool", "{why}", {
        "fault_unknown_pool": "correct its pool field, or add the pool to chooser.yaml",
    }),
    (BROKEN, "sensor", "{why}", {
        "fault_sensor_fails": "run the sensor there, as the user schedload",
        "fault_file_system": "check the mount, or its path in reporter.yaml",
    }),
    (WARNING, "sensor", "{why}", {"fault_sensor_lines": f"{_ITS_LOG} shows the lines"}),
    (WARNING, "clock", "{why}", {"fault_clock": "run an NTP client there and on the chooser"}),
    (BROKEN, "gpu", "{why}", {"fault_gpu": f"try nvidia-smi there, and read {_ITS_LOG}"}),
    (BROKEN, "hosts", "{why}", {"fault_other": f"read {_ITS_LOG}"}),

    (OK, "ssh", "ssh, python3 and {directory} work", {"login_works": None}),
    (BROKEN, "ssh", "{why}", {
        "none_selected": "select hosts that `rschedule hosts` lists",
        "ssh_fails": "try `ssh -v HOST true`",
        "ssh_host_key": "ssh there once by hand, or correct its key in known_hosts",
        "ssh_denied": "put your key in authorized_keys there, and load it with ssh-add",
        "ssh_unknown_name": "give the host an `address` field, or a name that resolves here",
        "ssh_unreachable": "check that its sshd runs, and that this machine can reach it",
        "ssh_missing": "install ssh, or correct the `ssh` setting",
    }),
    (BROKEN, "python3", "{why}", {
        "no_python": "put python3, 3.6 or newer, on the PATH of an ssh command",
    }),
    (BROKEN, "directory", "{why}", {
        "no_directory": "mount it there, give jobs another with --cwd, or send a copy with --sync",
    }),
]  # fmt: skip
_KINDS = {
    code: (level, check, words, advice)
    for level, check, words, codes in _GROUPS
    for code, advice in codes.items()
}


class _Words(Formatter):
    """`str.format`, with the units that the messages above name."""

    def format_field(self, value: Any, format_spec: str) -> str:
        match format_spec:
            case "date":
                return time.strftime("%Y-%m-%d", time.gmtime(value))
            case "size":
                return format_size(value)
            case "hosts":
                return counted(value, "host")
            case "offset":
                return f"{format_duration(abs(value))} {'ahead of' if value > 0 else 'behind'}"
        return format(value, format_spec)


class Finding(NamedTuple):
    level: str
    check: str
    message: str
    advice: str | None
    hosts: tuple[str, ...]
    code: str
    fields: dict[str, Any]


def finding(code: str, hosts: Iterable[str] = (), **fields: Any) -> Finding:
    level, check, words, advice = _KINDS[code]
    fields = {
        name: without_secrets(value) if isinstance(value, str) else value
        for name, value in fields.items()
    }
    message = _Words().format(words, **fields)
    return Finding(level, check, message, advice, tuple(hosts), code, fields)


def known_or(code: str, otherwise: str) -> str:
    """Return `code` if the table has it. A peer may send a code that it lacks."""
    return code if code in _KINDS else otherwise


def gathered(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for all the hosts of which the same is said."""
    alike: dict[tuple[str, ...], tuple[Finding, set[str]]] = {}
    for one in findings:
        alike.setdefault((one.code, one.level, one.message), (one, set()))[1].update(one.hosts)
    return [one._replace(hosts=tuple(sorted(its, key=str.lower))) for one, its in alike.values()]
