"""One fixed series of commands and library calls, whose answers any mix of releases must match.

It uses each old flag and keyword, with a value that changes the answer where one can.
"""

import json
import shlex
import socket
import sys

from tests.compat.releases import Python
from tests.daemons import eventually

SETTINGS = {
    "counters": {"seat": 2},
    "pools": {"lab": {}},
    "accounts": {"nightly": {"weight": 50, "limit": {"cpus": 500}}},
}
# A pick with no keywords takes a, which is rated best. Only r is reserved.
HOSTS = {
    "a": "cpus=4 mem_total=8G rating_mult=0.5 reservable=1 osname=linux archname=one",
    "b": "cpus=8 mem_total=64G gpus=2 class_sim=1 pool=lab osname=linux archname=two",
    "r": "cpus=16 mem_total=8G rating_mult=0.1 reservable=1 osname=linux archname=one",
}
# A value for each request keyword, with any others that it needs.
KEYWORDS = {
    "classes": {"classes": ["sim"]},
    "match": {"match": "cpus == 8"},
    "allow_reserved": {"allow_reserved": True},
    "pool": {"pool": "lab"},
    "host": {"host": "b"},
    "hold_load": {"hold_load": 2.5},
    "cpus": {"cpus": 6},
    "mem": {"mem": "16G"},
    "gpus": {"gpus": 1},
    "use": {"use": "seat=2"},
    "bind": {"bind": True},
    "rating": {"rating": "0 - cpus"},
    "favor_host": {"favor_host": "b"},
    "max_jobs": {"max_jobs": 2, "jobs_running": 2},
    "jobs_running": {"max_jobs": 2, "jobs_running": 1},
    "keep_idle_cpus": {"keep_idle_cpus": 20},
    "count": {"count": 3},
    "distinct": {"count": 3, "distinct": True},
    "allow_none": {"allow_none": True},
    "hold_key": {},
    "hold_time": {},
    "priority": {"priority": 7},
    "comment": {"comment": "note"},
    "wait": {"wait": 5},
    "account": {"account": "nightly"},
    "app": {"app": "sim"},
    "size": {"size": 2},
    "group": {"group": "coarse"},
    "platform": {"group": "fine", "platform": "fine"},
}
# The limits on jobs apply only with allow_none.
GATES = ("max_jobs", "jobs_running", "keep_idle_cpus")
KEYED = {"hold_key": "k", "hold_time": "1h"}
# The words for each flag that is not a request keyword with dashes.
FLAGS = {
    "--class": "--class sim",
    "--load": "--load 2.5",
    "--similar": "--similar",
    "--no-favor": "--no-favor",
    "--fields": "--fields cpus,mem_free",
    "--sort": "--sort -cpus",
    "--format": "--format parallel",
    "--kill": "--kill TERM",
    "--min": "--min 100",
    "--max": "--max 2",
    "--verbose": "--cpus 2 --verbose",
}
PICKS = ("best", "best_or_none", "hold")
LISTINGS = ("hosts", "hostnames", "idle_host_names", "jobs", "classes", "holds", "top", "loads")
SELECTING = ("hosts", "hostnames", "idle_host_names", "jobs", "classes", "holds", "cpus")

CHANGES = """
    reserve --host a --for 2h --comment=-mine
    release --host a
    drain --host a --for 2h --comment=-disk
    undrain --host a
    allow_class extra --host a
    deny_class extra --host a
    set_stored rack=3 row=x --host a
    unset_stored row --host a
    set_const floor=2 --host a
"""
OTHER_LINES = """
    --json hold --hold-key k --hold-time 1h --app sim --account nightly
    hold_renew k --hold-time 2h --user ci
    --json holds
    --json shares
    hold_release k --outcome ok --elapsed 12 --user ci
    --json holds sleep 0
    hostnames --no-allow-reserved
    hostnames --allow_reserved --debug
    idle-host-names
    best --hold-time 0
    hold --hold-key k hold_release k
    hostnames --dhost 127.0.0.1 --port {port} --config {folder}/plain.yaml
    best --keep-idle-cpus 20 --allow-none
    reserve --host b
    best --cpus many
    best --match 'cpus >'
    best --match 'cpus > 512'
    hosts --dhost 127.0.0.1:{closed}
    hosts --config {folder}/tls.yaml
    run --match 'cpus > 512' -- true
"""
# The wording and the numbers of these may change from one release to the next.
LINES_BY_SHAPE = """
    --json status
    --json health --host a --app sim
    --json usage
    --json explain --match 'cpus > 512'
    --json explain --keep-idle-cpus 20 --allow-none
    --json capacity
    health --reset --host a --app sim
    --version
    completion bash
    completion zsh
"""
CALLS = """
    farm.ping()
    [farm.get_host('a'), farm.get_host('nowhere')]
    [(a := farm.get_host('a')).cpus, a['cpus'], 'cpus' in a, a.exists('x'), a.get('x', default=1)]
    farm.best(match=lambda host: host.cpus == 8, rating=lambda host: 1, hold_time=0)
    farm.hostnames(match=lambda host: host.cpus == 8)
    schedload.best(dhost='127.0.0.1', port=port, hold_time=0)
    schedload.best_or_none(dhost='127.0.0.1', port=port, hold_time=0)
    [farm.reserve(host='a', comment='-mine', duration='2h'), farm.get_host('a')]
    [farm.release(host='a'), farm.release('a')]
    [farm.drain(host='a', comment='-disk', duration=600), farm.get_host('a')]
    [farm.undrain(host='a'), farm.get_host('a')]
    [farm.set_stored('a', rack=None, bay=4), farm.set_const(host='a', aisle=1), farm.get_host('a')]
    [farm.best(hold_key='k'), farm.hold_renew(key='k', hold_time='1h'), farm.holds()]
    [farm.hold_release(key='k', outcome='failed', elapsed=3), farm.holds()]
    [farm.hold(hold_key='k').release(outcome='ok', elapsed=1), farm.holds()]
    farm.schedule([schedload.ResourceReq(host='b'), schedload.ResourceReq(use='seat')], **keyed)
    farm.hold_release('k')
    farm.best(keep_idle_cpus=20, allow_none=True)
    farm.best(match='cpus > 512')
    farm.best(match='cpus >')
    farm.best(cpus='many')
    farm.reserve('b')
    schedload.Client(f'127.0.0.1:{closed}', timeout=0.1).ping()
    schedload.Client(tls_ca='system', token='slt_none').ping()
"""


def _lines(text):
    return [line.strip() for line in text.strip().splitlines()]


def _request(keyword):
    return KEYWORDS[keyword] | ({"allow_none": True} if keyword in GATES else {})


def _as_flags(request):
    return " ".join(
        f"--{name.replace('_', '-')}" + ("" if value is True else f" {shlex.quote(str(value))}")
        for name, value in request.items()
    )


def _words_for(flag, known):
    if flag in FLAGS:
        return FLAGS[flag]
    request = _request(flag[2:].replace("-", "_"))
    return _as_flags({n: v for n, v in request.items() if f"--{n.replace('_', '-')}" in known})


class Tour:
    """`exact` has the answers that must be equal; `by_shape`, those whose keys must be kept."""

    def __init__(self, cluster, flags, old_names, closed_port):
        self.exact, self.by_shape = {}, {}
        self._cluster = cluster
        self._python = Python(cluster)
        self._places = {"port": cluster.ports[0], "closed": closed_port}
        cluster.start_chooser(SETTINGS)
        for name, fields in HOSTS.items():
            cluster.start_reporter(name, *fields.split(), wait=False)
        cluster.await_hosts(*HOSTS)
        self._python("farm = schedload.Client()", keyed=KEYED, **self._places)
        self._python("farm.reserve('r', '-taken')")
        self._try_each_flag(flags, old_names["aliases"])
        self._try_each_keyword(old_names)
        self._try_other_commands()
        for source in _lines(CALLS):
            self._call(source)
        self._try_a_real_host()

    def _note(self, title, outcome, *, exact):
        # Numbered, since a line may be run more than once.
        number = len(self.exact)
        if not exact:
            self.by_shape[f"{number}: {title}"] = outcome
            outcome = {name: outcome[name] for name in ("status", "error") if name in outcome}
        self.exact[f"{number}: {title}"] = outcome

    def _run(self, line, *, program="rschedule", exact=True):
        words = shlex.split(line.format(folder=self._cluster.folder, **self._places))
        done = self._python("command(program, *words)", program=program, words=words)
        printed = done["stdout"].splitlines()
        if "--json" in words:
            printed = [json.loads(text) for text in printed]
        self._note(f"{program} {line}", {"status": done["status"], "out": printed}, exact=exact)

    def _call(self, source, *, exact=True):
        self._note(source, self._python("outcome(text)", text=source), exact=exact)

    def _list_and_release(self):
        self._call("[farm.holds(), farm.hold_release('k')]")

    def _try_each_flag(self, flags, aliases):
        for name in (*PICKS, *LISTINGS, "explain", "capacity"):
            known = flags[f"rschedule {name}"].keys() - flags["rschedule"].keys()
            for words in ["", *(_words_for(flag, known) for flag in sorted(known))]:
                if name in PICKS:
                    self._run(f"--json {name} {words} {_as_flags(KEYED)}")
                    self._list_and_release()
                else:
                    keyed = _as_flags(KEYED) if name == "explain" else ""
                    self._run(f"--json {name} {words} {keyed}", exact=name in LISTINGS)
        lines = {
            "hold_load": "--json best --hold-load 2 --hold-key k holds hold_release k",
            "classes": "hostnames --classes sim",
            "duration": "reserve --host a --duration 1h release",
            "h": "-h",
        }
        for alias in aliases:
            self._run(lines[alias], exact=alias != "h")

    def _try_each_keyword(self, names):
        for keyword in names["part"] + names["hold"]:
            request = _request(keyword) | KEYED
            for call in ("schedload.best", "schedload.best_or_none", *(f"farm.{p}" for p in PICKS)):
                self._call(f"{call}(**{request})")
                self._list_and_release()
            part = {name: request.pop(name) for name in names["part"] if name in request}
            self._call(f"farm.schedule([schedload.ResourceReq(**{part})], **{request})")
            self._list_and_release()
            for call in ("farm.explain", "farm.capacity"):
                self._call(f"{call}(**{part | request})", exact=False)
        self._call("farm.schedule([schedload.ResourceReq()], hold_load=2, hold_key='k')")
        for keyword in names["selection"]:
            selection = {"allow_reserved": False} | KEYWORDS[keyword]
            for method in SELECTING:
                self._call(f"farm.{method}(**{selection})")
        self._list_and_release()

    def _try_other_commands(self):
        (self._cluster.folder / "plain.yaml").write_text("timeout: 20s")
        (self._cluster.folder / "tls.yaml").write_text("tls_ca: system")
        for line in _lines(CHANGES):
            self._run(f"--json {line} hosts")
        for line in _lines(OTHER_LINES):
            self._run(line)
        for line in _lines(LINES_BY_SHAPE):
            self._run(line, exact=False)

    def _try_a_real_host(self):
        """What is measured varies, so only the keys of these answers are compared."""
        cluster, python, here = self._cluster, self._python, socket.gethostname()
        settings = {"process_interval": 0.2}
        cluster.start_reporter(here, "cpus=999", fake=False, settings=settings)
        busy = cluster.spawn("-c", "while True: pass", program=sys.executable)
        self._places["pid"] = busy.pid
        is_busy = "pid in [p['pid'] for p in farm.get_host(here).top_processes if p['pctcpu'] > 3]"
        has_slow_fields = "{'total_rss', 'fs_root_size'} <= farm.get_host(here).fields().keys()"
        self._run("fixed_load {pid} --load 2 cmnd_comment {pid} --comment busy --host " + here)
        eventually(lambda: python(is_busy, pid=busy.pid, here=here) and python(has_slow_fields))
        for line in ("loads", "top", "hosts", "hostnames --format mpi"):
            self._run(f"--json {line}", exact=False)
        self._call("farm.get_host(here)", exact=False)
        self._run("", program="rhosts", exact=False)
        self._run("", program="rloads", exact=False)
        self._run("--once", program="rtop", exact=False)
        self._run("--dry-run --cpu-min 100000 --reserved-min 1000", program="slpolice")
        self._call("[farm.fixed_load(pid=pid, load=3, host=here), farm.get_host(here).fixed_load]")
        self._call("farm.cmnd_comment(pid=pid, comment='again', host=here)")
        self._call("farm.hold(host=here).attach(pid=pid, rank=0)")
        busy.kill()
