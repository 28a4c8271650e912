"""The longest that one client's heavy request keeps another client's plain picks waiting.

A case is a context manager. It prepares the farm, yields the heavy action, and tidies up.
"""

import http.client
import itertools
import multiprocessing
import time
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from statistics import median

import yaml

import schedload
from benchmarks.fleet import POOLS, const_fields
from benchmarks.picks import LARGEST
from benchmarks.rig import LONGEST_SECONDS, NEVER_FREE, Rig, chosen, each_with_its_own_mem
from tests.daemons import eventually, free_port

TARGET = 300
TRIES = 3
# A stall this long is not noise, so its case is not tried again.
HOPELESS_SECONDS = 5
# Picks go on this long after the action, to meet work that the chooser has put off.
AFTERMATH_SECONDS = 0.5
KEPT = {"hold_key": "heavy", "hold_time": "1h"}
RELEASE = {"op": "hold_release", "key": "heavy"}
# A chooser may refuse an expression or a search that is past its budget.
TOO_COSTLY = ("expression", "usage", "refused")

# Each try differs from the last by one of these, so that no cache answers it.
_fresh = itertools.count(1)


def _pick_back_to_back(dhost, pipe):
    """Between each two messages, time picks. Answer with the median pick and the longest call."""
    with schedload.Client(dhost, timeout=LONGEST_SECONDS) as client:
        client.hold().release()
        while pipe.poll(LONGEST_SECONDS):
            pipe.send(pipe.recv())
            picks, releases, end = [], [], time.monotonic() + LONGEST_SECONDS
            while not pipe.poll() and time.monotonic() < end:
                start = time.perf_counter()
                with client.hold():
                    picked = time.perf_counter()
                releases.append(time.perf_counter() - picked)
                picks.append(picked - start)
            pipe.recv()
            pipe.send((median(picks), max(picks + releases)))


class Bystander:
    """The client that makes the plain picks, in a process of its own."""

    def __init__(self, dhost):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_pick_back_to_back, args=(dhost, theirs))
        self._process.start()
        theirs.close()

    def _ask(self, message):
        self._pipe.send(message)
        return self._pipe.recv()

    def during(self, action):
        self._ask("start")
        start = time.perf_counter()
        answer = action()
        own = time.perf_counter() - start
        time.sleep(AFTERMATH_SECONDS)
        usual, longest = self._ask("stop")
        return {"answer": answer, "own": own, "median": usual, "longest": longest}

    def close(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _answer(wire, frame, *expected):
    """Send a request, and check that it ends, or starts to wait, in one of the ways expected."""
    wire.send(frame)
    while (answer := wire.receive())["op"] == "rows" or answer.get("busy"):
        pass
    outcome = answer.get("code", answer["op"])
    assert outcome in (expected or ["ok"]), answer
    return outcome


def _pick(*parts, **options):
    return {"op": "pick", "parts": list(parts), **KEPT, **options}


def _globs(otherwise):
    """160 globs that no host meets, or one more condition: nearly the longest expression."""
    globs = "".join(f'glob(hostname,"*{number:02x}z*")or ' for number in range(160))
    return f"{globs}rack == -{next(_fresh)} or {otherwise}"


def _sends(make_frame, *expected, after=None):
    """The case of one request. Both frames are made from the number of hosts."""

    @contextmanager
    def case(rig):
        with closing(rig.wire()) as wire:
            if after:
                _answer(wire, after(rig.hosts))
            yield partial(_answer, wire, make_frame(rig.hosts), *expected)
        with closing(rig.wire()) as wire:
            _answer(wire, RELEASE)
        rig.await_empty_queue()

    return case


def _calls(action):
    return lambda rig: nullcontext(partial(action, rig))


def _every_slot(hosts, **more):
    return _pick({"count": hosts, **more})


def _long_parts(hosts):
    return _pick(*({"match": _globs(f"rack == {n}")} for n in range(32)))


def _rival_parts(hosts):
    return _pick(
        *({"cpus": 4 + n % 8, "mem": f"{1 + n}G", "count": hosts // 32} for n in range(32))
    )


def _too_many_parts(hosts):
    """31 hosts match, and none can take two of the 32 parts."""
    large = [one["hostname"] for one in map(const_fields, range(hosts)) if one["cpus"] == 64]
    few = f"hostname in {large[:31]} and rack != -{next(_fresh)}"
    return _pick(*({"match": few, "cpus": 33 + n % 8, "mem": f"{1 + n}G"} for n in range(32)))


def _sized(op):
    return lambda hosts: {"op": op, "parts": [{"cpus": 4, "mem": 2**34 + next(_fresh)}]}


def _match_by_function(rig):
    assert rig.client.best(match=lambda host: True, hold_time=0)


def _ask_all(rig, frames):
    """On many connections at once, so that the store writes many holds together."""
    frames = iter(frames)
    with ExitStack() as stack:
        wires = [stack.enter_context(closing(rig.wire())) for _ in range(25)]
        while wave := list(zip(wires, frames, strict=False)):
            for wire, frame in wave:
                wire.send(frame)
            for wire, _ in wave:
                answer = wire.receive()
                assert answer["op"] == "ok", answer


def _place_holds(rig, count, options=lambda number: {}):
    _ask_all(rig, (_pick({}, hold_key=f"held{n}", **options(n)) for n in range(count)))


def _are_holds_left(wire):
    """Other than the bystander's one."""
    wire.send({"op": "holds", "limit": 2})
    rows = []
    while (answer := wire.receive())["op"] == "rows":
        rows += answer["rows"]
    return len(rows) > 1


def _await_no_holds(wire):
    eventually(lambda: not _are_holds_left(wire), LONGEST_SECONDS)


@contextmanager
def _expiring(rig):
    """A hold for each host, all with one deadline. A sample says how far off that must be."""
    with closing(rig.wire()) as wire:
        _place_holds(rig, 1)  # The first pick of a kind may be slow.
        start = time.monotonic()
        _place_holds(rig, rig.hosts // 10)
        end = time.monotonic() + 5 + 15 * (time.monotonic() - start)
        _place_holds(rig, rig.hosts, lambda number: {"hold_time": end - time.monotonic()})
        assert len(rig.client.holds()) == rig.hosts
        time.sleep(end - time.monotonic() - 0.1)
        yield partial(_await_no_holds, wire)


@contextmanager
def _owner_dying(rig):
    """The action's time includes the second for which a chooser waits for the owner to return."""
    count, owned = rig.hosts // 2, {"session": f"owner{next(_fresh)}"}
    with closing(rig.wire()) as wire, closing(rig.wire()) as lifeline:
        _answer(lifeline, {"op": "beat"} | owned)
        _place_holds(rig, count, lambda number: owned | {"serial": number + 1})
        assert lifeline.ask({"op": "beat"} | owned)["holds"] == count
        yield lambda: lifeline.close() or _await_no_holds(wire)


def _settings(rig):
    return yaml.safe_load(rig.chooser.config.read_text())


def _reload(rig):
    changed = _settings(rig) | {"starvation_age": 3600 + next(_fresh)}
    rig.chooser.reload(yaml.safe_dump(changed))


def _scrape(rig):
    port = _settings(rig)["metrics"]["port"]
    with closing(http.client.HTTPConnection("127.0.0.1", port, LONGEST_SECONDS)) as connection:
        connection.request("GET", "/metrics")
        assert connection.getresponse().read().count(b"schedload_host_load{") == rig.hosts


@contextmanager
def _with_holds(rig):
    _place_holds(rig, rig.hosts)
    yield
    assert len(rig.client.holds()) == rig.hosts
    _ask_all(rig, (RELEASE | {"key": f"held{number}"} for number in range(rig.hosts)))


def _with_waiters(rig):
    return rig.waiters(each_with_its_own_mem(1000))


def _quiet():
    time.sleep(1)


# The cases, under the state of the farm that they share.
SCENES = {
    nullcontext: {
        "nothing": lambda rig: nullcontext(_quiet),
        "globs": _sends(lambda _: _pick({"match": _globs("cpus < 0")}), "no_match", *TOO_COSTLY),
        "globs-waiter": _sends(
            lambda _: _pick({"match": _globs(f"mem_free > {NEVER_FREE}")}, wait="1h"),
            *("waiting", *TOO_COSTLY),
        ),
        "globs-rating": _sends(
            lambda _: _pick({"rating": f"1 if {_globs('cpus < 0')} else rating"}), "ok", *TOO_COSTLY
        ),
        "long-parts": _sends(_long_parts, "ok", *TOO_COSTLY),
        "mistyped-host": _sends(
            lambda _: _pick({"host": f"ndoe{next(_fresh):05}.farm.example"}), "no_match", "usage"
        ),
        "count": _sends(_every_slot),
        "count-release": _sends(lambda _: RELEASE, after=_every_slot),
        "count-distinct": _sends(partial(_every_slot, distinct=True)),
        "count-replacing": _sends(_every_slot, after=_every_slot),
        "rival-parts": _sends(_rival_parts),
        "too-many-parts": _sends(_too_many_parts, "no_host", "no_match", *TOO_COSTLY),
        "capacity": _sends(_sized("capacity")),
        "explain": _sends(_sized("explain")),
        "function": _calls(_match_by_function),
        "expiry": _expiring,
        "owner-dies": _owner_dying,
    },
    _with_holds: {
        **{
            op: _sends(lambda _, op=op: {"op": op})
            for op in ("hosts", "holds", "status", "shares", "slots")
        },
        "metrics": _calls(_scrape),
    },
    _with_waiters: {"reload": _calls(_reload)},
}


def _one_case(rig, bystander, case, plain_pick):
    tries = []
    while len(tries) < TRIES and all(one["longest"] < HOPELESS_SECONDS for one in tries):
        with case(rig) as action:
            tries.append(bystander.during(action))
    longest, own = (median(one[name] for one in tries) for name in ("longest", "own"))
    return {
        "ratio": round(longest / plain_pick),
        "longest, ms": round(longest * 1e3, 1),
        "own, ms": round(own * 1e3, 1),
        "answer": tries[-1]["answer"] or "ok",
    }


def measure(*names, hosts=LARGEST):
    names = chosen(names, [name for cases in SCENES.values() for name in cases])
    settings = {"pools": POOLS, "accounts": {"default": {}}, "metrics": {"port": free_port()}}
    with Rig(hosts, settings=settings) as rig, closing(Bystander(rig.cluster.dhost)) as bystander:
        plain_pick = median(bystander.during(_quiet)["median"] for _ in range(TRIES))
        found = {"target ratio": TARGET, "plain pick, us": round(plain_pick * 1e6, 1)}
        for scene, cases in SCENES.items():
            if wanted := [name for name in cases if name in names]:
                with scene(rig):
                    for name in wanted:
                        found[name] = _one_case(rig, bystander, cases[name], plain_pick)
    return found
