import asyncio
import re
import socket
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from functools import wraps

from schedload._rtop.app import Rtop
from schedload._rtop.selection import Selection
from tests.daemons import BIN, PATIENCE, eventually
from tests.gpu_fields import A100, GB, T4, gpu_fields

NASTY = "[bold]x\n\x1b[2J[/]"
ESCAPED = re.escape(r"[bold]x\n\x1b[2J[/]")


def on_asyncio(test):
    """textual runs on asyncio, and pytest here would give a coroutine to trio."""

    @wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run


class Viewer:
    def __init__(self, pilot):
        self.app, self.press, self.click = pilot.app, pilot.press, pilot.click

    @property
    def text(self):
        widgets = (one for one in self.app.screen.query("Static, Listing") if one.region)
        return "\n".join(line.text for one in widgets for line in one.render_lines(one.size.region))

    async def sees(self, *patterns, without=r"\0"):
        deadline = time.monotonic() + PATIENCE
        while True:
            text = self.text
            if all(re.search(one, text) for one in patterns) and not re.search(without, text):
                return
            assert time.monotonic() < deadline, text
            await asyncio.sleep(0.05)

    async def enter(self, key, text):
        await self.press(key, *text, "enter")


@asynccontextmanager
async def rtop(client, size=(80, 24), **selection):
    async with Rtop(client._api, Selection(**selection)).run_test(size=size) as pilot:
        yield Viewer(pilot)


def reservation(user, comment="tests"):
    return {"reserved": comment, "reserved_by": user, "reserved_until": time.time() + 5430}


@on_asyncio
async def test_hosts_show_their_load_and_what_is_unusual(farm, add_host):
    busy = add_host("busy", 8, mem_total=16 * GB, dynamic={"report_load": 6, "mem_free": 4 * GB})
    add_host("unused", stored=reservation("ci"))
    add_host("used", stored=reservation("sim"), dynamic={"report_load": 2})
    add_host("closed", stored={"drained": "ops at 03-Mar 09:15 new disk", "drained_by": "ops"})
    leaving = add_host("leaving")
    add_host("quiet", interval=1)
    async with rtop(farm.client()) as viewer:
        await viewer.sees(
            r"6 hosts  2 reserved \(1 idle\)  1 drained",
            r"8 of 28 CPUs",
            r"12G of 16G",
            r"busy +━+─+ +6\.0/8 +━+─+ +4G +▅",
            r"unused .* IDLE reserved ci 1h\d\dm",
            r"\nused .*[▁-▇] +reserved sim 1h\d\dm left",
            r"closed .* drained ops  new disk",
            without="Pools|Shares|Health|GPUs|Counters|POOL",
        )
        busy.send({"op": "report", "dynamic": {"report_load": 1}})
        leaving.close()
        await viewer.sees(r"busy .* 1\.0/8", r"quiet .* slow", "1 slow")
        await viewer.sees("5 hosts .* 1 down", r"leaving +▁* +down \d+s")
        farm.run("drain", "--host", "leaving", "--comment", "new fan")
        await viewer.sees(r"leaving .* down \d+s  new fan  drained")
        await viewer.enter("/", "leaving")
        await viewer.press("enter")
        await viewer.sees("down_since 20", "its reporter is gone", "new fan")
        await viewer.press("escape", "escape")
        farm.run("forget", "--host", "leaving")
        await viewer.sees("5 hosts", without="leaving|down")


@on_asyncio
async def test_sorting_and_filtering(farm):
    farm.add_host("a", dynamic={"report_load": 1}, class_sim=1)
    farm.add_host("b", dynamic={"report_load": 3}, class_sim=1)
    farm.add_host("q", 16, dynamic={"report_load": 8})
    async with rtop(farm.client()) as viewer:
        await viewer.sees(r"\na .*\nb .*\nq ")
        await viewer.press("s")
        await viewer.sees(r"LOAD▼.*\nb .*\nq .*\na ")
        await viewer.press("r")
        await viewer.sees(r"LOAD▲.*\na .*\nq .*\nb ")
        await viewer.click("#hosts", offset=(1, 0))
        await viewer.sees("HOST▲")

        await viewer.enter("c", "sim")
        await viewer.sees("2 hosts", "classes: sim", without=r"\nq ")
        await viewer.enter("m", "cpus>")
        await viewer.sees("bad expression")
        await viewer.press("8", "enter")
        await viewer.sees("0 hosts", "Nothing passes the filter")
        await viewer.press("escape")
        await viewer.enter("/", "q")
        await viewer.sees("3 hosts", r"\nq ", without=r"\n[ab] ")


@on_asyncio
async def test_panes_and_details_show_any_text_harmlessly(farm, add_host):
    processes = [{"pid": 77, "user": NASTY, "pctcpu": 95, "command": NASTY}]
    add_host("a", 2, processes=processes, note=NASTY, pool=NASTY)
    add_host("b", stored=reservation(NASTY, NASTY))
    client = farm.client()
    client.best(hold_key="first", hold_time=600, hold_load=2, comment="held " + NASTY)
    farm.spawn("best", "--wait", "5m", "--comment", "next " + NASTY)
    async with rtop(client, size=(200, 50)) as viewer:
        await viewer.sees(
            "1 hold  1 waiting",
            f"reserved {ESCAPED}",
            f"77 .* 95.0%  {ESCAPED}",
            f"first +held {ESCAPED}",
            f" 1 .*next {ESCAPED}",
            without="\x1b",
        )
        await viewer.press("enter")
        await viewer.sees("can be picked", "adj_load 2", "max_clock 2000", f"note {ESCAPED}")
        await viewer.press("escape", "down", "enter")
        await viewer.sees("cannot be picked", "needs not reserved", without="\x1b")
        await viewer.press("escape", "4")
        await viewer.sees(f"next {ESCAPED}", without="NOTES")


@on_asyncio
async def test_jobs_are_shown_and_found_by_id(farm):
    farm.add_host(socket.gethostname(), 1)
    for _ in range(2):
        farm.spawn("run", "--", "cat", stdin=subprocess.PIPE)
    client = farm.client()
    eventually(lambda: [row["state"] for row in client.ps()] == ["running", "waiting"])
    running, waiting = (row["id"] for row in client.ps())
    async with rtop(client) as viewer:
        await viewer.press("4")
        await viewer.sees(waiting)
        await viewer.press("3")
        await viewer.enter("/", running)
        await viewer.sees(rf"\n{running} .* cat")


@on_asyncio
async def test_pools_shares_and_track_records_get_panes(cluster):
    cluster.start_chooser("pools: {all: {}, lab: {parent: all}}\naccounts: {chips: {weight: 7}}")
    cluster.add_host("a", pool="all")
    cluster.add_host("b", 8, pool="lab")
    client = cluster.client()
    for host, outcome in [("a", "ok")] * 12 + [("b", "failed")] * 3:
        client.hold(host=host, app="vcs").release(outcome, 1)
    async with rtop(client) as viewer:
        await viewer.sees("5 Pools  6 Shares  7 Health", "1 failing", r"\nb .* vcs: \w")
        await viewer.press("5")
        await viewer.sees(r"\nall +2 +12 .*\n  lab +1 +8 ")
        await viewer.press("tab")
        await viewer.sees(r"chips +7 ")
        await viewer.press("7")
        await viewer.sees(r"\nb +vcs ")
        await viewer.enter("p", "lap")
        await viewer.sees("unknown pool lap; the pools are all, lab")
        await viewer.press("backspace", "b", "enter")
        await viewer.sees("1 host ", "pool: lab")
        cluster.run("health", "--reset", "--host", "b")
        await viewer.sees("NOTES", without="Health|failing")


@on_asyncio
async def test_gpus_and_counters_show_who_has_them(cluster):
    cluster.start_chooser("gpu_idle_after: 1\ncounters: {vcs: {total: 4, free_field: seats}}")
    use = {"gpu0_util": 0, "gpu1_util": 95, "gpu1_busy": 1, "gpu1_mem_used": 30 * GB, "seats": 3}
    host = cluster.add_host("g1", dynamic=use, **gpu_fields(T4, A100))
    process = {"gpu": 1, "pid": 7, "user": "out", "command": "train", "mem": 30 * GB}
    host.send({"op": "report", "gpu_processes": [process]})
    cluster.add_host("plain", class_sim=1)
    kept = ["--hold-key", "k", "--hold-time", "1h"]
    cluster.run("hold", "--gpus", 1, "--use", "vcs=2", *kept, env={"LOGNAME": "ci"})
    async with rtop(cluster.client()) as viewer:
        await viewer.sees("8 GPUs  9 Counters")
        await viewer.press("8")
        await viewer.sees(
            r"\ng1 +0 +Tesla T4 +─+ +0% +─+ +16G .*IDLE +ci for \d",
            r"\ng1 +1 +A100\S* +━+─* +95% +━+─+ +10G .*busy +out\* train 30G",
        )
        await viewer.enter("c", "sim")
        await viewer.sees("Nothing passes the filter", "8 GPUs")
        await viewer.press("escape", "9")
        await viewer.sees(r"\nvcs +━+─+.* 3 +4 +0 +ci=2 1 outside")
        host.close()
        await viewer.sees(r"\nvcs .*its reading is stale")


@on_asyncio
async def test_it_outlives_a_chooser_restart(farm):
    farm.add_host("before")
    async with rtop(farm.client(timeout=1)) as viewer:
        await viewer.sees("before")
        farm.chooser.kill()
        await viewer.sees("Not updated for .*no chooser answered", "before")
        farm.chooser.start()
        farm.add_host("after")
        await viewer.sees("after", "before .* down", without="Not updated")


@on_asyncio
async def test_a_long_list_scrolls_and_only_the_shown_pane_is_fetched(farm):
    for number in range(60):
        farm.add_host(f"h{number:02}")
    client, asked = farm.client(), []
    call = client._api.ask
    client._api.ask = lambda op, **arguments: asked.append(op) or call(op, **arguments)
    async with rtop(client) as viewer:
        await viewer.sees("h00", without="h59")
        await viewer.press("end")
        await viewer.sees("HOST▲", "h59", without="h00")
        assert "processes" not in asked
        await viewer.press("2")
        await viewer.sees("No process is busy")
        assert "processes" in asked


@on_asyncio
async def test_end_scrolls_to_rows_that_have_only_just_arrived(farm):
    farm.add_host("a")
    async with rtop(farm.client()) as viewer:
        await viewer.sees(r"\na ")
        listing = viewer.app.query_one("#hosts")
        listing.show(listing.rows * 60)
        listing.action_move(60)
        assert listing.scroll_offset.y + listing.size.height == 61


def test_in_a_pipe_it_prints_hosts_then_top_without_textual(farm, add_host):
    add_host("a", class_sim=1, processes=[{"pid": 77, "pctcpu": 95, "command": "simv"}])
    add_host("b")
    code = "import sys, schedload._rtop.main as m; m.main(); assert 'textual' not in sys.modules"
    printed = subprocess.check_output(
        [sys.executable, "-c", code, "--class", "sim"], env=farm.environment(), text=True
    )
    assert "simv" in printed
    assert printed == farm.run("hosts", "top", "--class", "sim").stdout


def test_on_a_terminal_quick_typing_goes_to_the_prompt(farm, terminal):
    farm.add_host("quiet1")
    session = terminal(BIN / "rtop")
    session.expect("quiet1")
    session.type("/qcm1\r")
    session.expect("Nothing passes the filter")
    session.type("q")
    assert session.exit_status() == 0


def test_local_needs_no_daemon(terminal):
    session = terminal(BIN / "rtop", "--local")
    session.expect("1 host")
    session.type("\x03")
    assert session.exit_status() == 0


def test_trouble_at_the_start_is_an_error(cluster, terminal):
    for words, status, message in [
        ([], 4, "no chooser answered"),
        (["--once"], 4, "no chooser answered"),
        (["--match", "cpus >"], 2, "bad expression"),
    ]:
        session = terminal(BIN / "rtop", *words)
        session.expect(message)
        assert session.exit_status() == status
