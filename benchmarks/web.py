"""How soon the farm page is usable and shows a change, and what open pages cost the chooser."""

import random
import ssl
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median

import psutil
import yaml

from benchmarks import picks
from benchmarks.fleet import const_fields
from benchmarks.rig import LONGEST_SECONDS, NEVER_FREE, Rig
from schedload._chooser.auth.tokens import mint, read_tokens, write_tokens
from tests.web.site import CHROMIUM, Site, chromium

HOSTS = 5000
PAGES = 50
REPORTS_A_SECOND = 1000
# Opening a window keeps the browser busy for about a second, whatever the page.
WINDOW_SECONDS = 2
JOBS_EACH = 10
FARM, JOBS = "/live/farm", "/live/jobs"
OTHER_PAGES = ("gpus", "jobs", "where?cpus=4", "reservations", "usage")


def _name(number):
    return const_fields(number)["hostname"]


def _mixed():
    """Half show the farm, ten each a host of their own, and the rest the other pages."""
    routes = [FARM] * (PAGES // 2) + [f"/live/host?name={_name(number)}" for number in range(10)]
    return routes + [f"/live/{page}" for page in OTHER_PAGES] * 3


def _add_tokens(rig):
    """Each viewer has their own, as on a real farm."""
    path = str(rig.credentials / "tokens.json")
    secrets, tokens = zip(
        *(mint(f"viewer{number}", "user") for number in range(PAGES)), strict=True
    )
    write_tokens(path, [*read_tokens(path), *tokens])
    return secrets


@contextmanager
def _open_pages(site, tokens, routes):
    argv = [sys.executable, "-m", "benchmarks.open_pages", str(site.port)]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as pages:
        try:
            pages.stdin.writelines(f"{a} {b}\n" for a, b in zip(tokens, routes, strict=False))
            pages.stdin.close()
            assert pages.stdout.readline() == "ready\n"
            yield
            assert pages.poll() is None, "a page failed"
        finally:
            pages.kill()


def _signed_in(browser, token):
    context = browser.new_context(extra_http_headers={"Authorization": f"Bearer {token}"})
    return context.new_page()


def _await_first_row(page, name):
    """Until it is painted. A text selector would itself take long, among this many elements."""
    is_first = "name => document.querySelector('td')?.textContent === name"
    page.wait_for_function(is_first, arg=name, polling=20)
    page.evaluate("() => new Promise(done => requestAnimationFrame(() => setTimeout(done)))")


def _time_to_use(rig, browser, token):
    """With a new rweb and an empty browser cache: until a search has found the last host."""
    site = Site(rig.cluster)
    page = _signed_in(browser, token)
    time.sleep(WINDOW_SECONDS)
    began = time.perf_counter()
    page.goto(site.url)
    _await_first_row(page, _name(0))
    shown = time.perf_counter() - began
    page.keyboard.press("/")
    page.keyboard.insert_text(_name(HOSTS - 1))
    _await_first_row(page, _name(HOSTS - 1))
    searched = time.perf_counter() - began
    page.context.close()
    site.daemon.stop()
    began = time.perf_counter()
    rig.cluster.run("hosts", "--json")
    return shown, searched, time.perf_counter() - began


def _time_to_show_changes(rig, browser, site, token):
    admin = yaml.safe_load((rig.credentials / "admin.yaml").read_text())["token"]
    client, page, times = rig.cluster.client(token=admin), _signed_in(browser, token), []
    page.goto(site.url)
    _await_first_row(page, _name(0))
    chance = random.Random(1)
    for number in range(15):
        time.sleep(chance.random())
        began = time.perf_counter()
        client.drain(_name(number))
        page.wait_for_function(
            "count => document.querySelectorAll('td .drained').length > count",
            arg=number,
            polling=20,
        )
        times.append(time.perf_counter() - began)
    page.context.close()
    client.undrain([_name(number) for number in range(len(times))])
    return {"median s": round(median(times), 2), "worst s": round(max(times), 2)}


def _cpu_percents(processes, seconds=8):
    def used():
        # Unlike `cpu_times`, this is not in ticks of 10 ms.
        texts = (Path(f"/proc/{one.pid}/schedstat").read_text() for one in processes)
        return [int(text.split()[0]) / 1e9 for text in texts]

    before = used()
    time.sleep(seconds)
    return [100 * (end - start) / seconds for start, end in zip(before, used(), strict=True)]


@contextmanager
def _waiting_jobs(rig, tokens):
    """Each viewer has some, whose arguments must be fetched for that viewer alone."""
    tls = ssl.create_default_context(cafile=rig.credentials / "ca.crt")
    with ExitStack() as stack:
        for number, token in enumerate(tokens * JOBS_EACH):
            wire = stack.enter_context(closing(rig.cluster.wire(tls)))
            wire.ask({"op": "hello", "version": 1, "role": "client", "token": token})
            job = {"job_id": f"job{number}", "command": f"sim --seed {number}", "wait": "1h"}
            wire.send({"op": "pick", "parts": [{"mem": NEVER_FREE}]} | job)
            assert (answer := wire.receive())["op"] == "waiting", answer
        yield


def _cost_of_jobs(rig, site, tokens):
    with _waiting_jobs(rig, tokens):
        cost = _cost(rig, site, tokens, {"one": [JOBS], "fifty": [JOBS] * PAGES})
        with _open_pages(site, tokens, [JOBS] * PAGES):
            ages = []
            for token in tokens:
                time.sleep(0.3)
                ages.append(site.json(JOBS, token=token)["age"])
    return cost | {
        "age among fifty": {"median s": round(median(ages), 1), "worst s": round(max(ages), 1)}
    }


def _cost(rig, site, tokens, cases):
    """The chooser's CPU time, in rounds taken in turn. It includes taking in the reports."""
    processes = [rig.chooser, site.daemon]
    found = {name: [] for name in cases}
    for _ in range(5):
        for name, routes in cases.items():
            with _open_pages(site, tokens, routes):
                time.sleep(1)
                found[name].append(_cpu_percents(processes))
    cost = {name: [median(one) for one in zip(*its, strict=True)] for name, its in found.items()}
    return {
        name: {
            "chooser %": round(chooser, 1),
            "against one": round(chooser / cost["one"][0], 2),
            "rweb %": round(rweb, 1),
        }
        for name, (chooser, rweb) in cost.items()
    }


def measure():
    if not CHROMIUM:
        return "needs the package chromium"
    with Rig(HOSTS, tls=True) as rig:
        tokens, site = _add_tokens(rig), Site(rig.cluster)
        rig.client = rig.cluster.client(token=tokens[0], timeout=LONGEST_SECONDS)
        rig.fleet.set_rate(REPORTS_A_SECOND)
        with chromium() as browser:
            times = [_time_to_use(rig, browser, tokens[0]) for _ in range(5)]
            labels = ("shown", "searched", "rschedule hosts --json")
            found = {
                label: {"median s": round(median(its), 2), "worst s": round(max(its), 2)}
                for label, its in zip(labels, zip(*times, strict=True), strict=True)
            }
            found["a change"] = _time_to_show_changes(rig, browser, site, tokens[0])
            with _open_pages(site, tokens, [FARM] * PAGES):
                found["a change, among fifty"] = _time_to_show_changes(
                    rig, browser, site, tokens[0]
                )
        cases = {"none": [], "one": [FARM], "fifty": [FARM] * PAGES, "fifty mixed": _mixed()}
        found["cost"] = _cost(rig, site, tokens, cases)
        found["cost of the jobs page"] = _cost_of_jobs(rig, site, tokens)
        rig.fleet.set_rate(0)
        found["under traffic, with none"] = picks.under_traffic(rig)
        with _open_pages(site, tokens, _mixed()):
            found["picks, among fifty"] = picks.by_request(rig)
            found["under traffic, among fifty"] = picks.under_traffic(rig)
        found["rweb MB"] = round(psutil.Process(site.daemon.pid).memory_info().rss / 1e6)
        return found
