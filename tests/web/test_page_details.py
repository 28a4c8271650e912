"""What each page says is true, and can be reached and acted on. In Chromium."""

import csv
import re
import shlex
import time
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from schedload._chooser.storage.history_file import HistoryFile
from schedload._chooser.storage.usage_file import UsageFile
from schedload._core.features.metering.sums import FARM, Sums
from tests.daemons import eventually
from tests.gpu_fields import A100, T4, gpu_fields
from tests.history_rows import ended_job
from tests.jobs.lab import SEAT, gated, let_end, started
from tests.spools import kill, own_spool, process_of
from tests.usage_rows import write
from tests.web.site import ZONE, Site
from tests.web.test_pages import MARKUP, card, confirm, expect, sign_in

pytestmark = pytest.mark.slow(needs="chromium")

PHONE = {"width": 360, "height": 640}
GB = 2**30


def state_file(cluster, name):
    return cluster.folder / f"state-{cluster.ports[0]}" / name


def tile(page, label):
    return page.locator(".tile", has=page.get_by_text(label, exact=True))


def in_days(days, hour):
    day = datetime.now(ZoneInfo(ZONE)) + timedelta(days)
    return day.replace(hour=hour, minute=0, second=0, microsecond=0)


def typed(moment):
    return f"{moment:%Y-%m-%dT%H:%M}"


def test_a_jobs_page_and_what_may_be_cancelled(idle_shop, page):
    shop = idle_shop.start(credentials=True)
    site = Site(shop.cluster)
    running = shop.submit("ci", *SEAT, "--class=sim", "--", *gated("job"), MARKUP, "W" * 500)
    started("job")
    shop.run("set_const", "gpus=2", env=shop.env("admin"))
    waiting = shop.submit("qa", *SEAT, "--gpus=2", "--", "true")
    Path("jobs").write_text("true\n" * 1234)
    batch = shop.run("batch", "jobs", "--detach", *SEAT, env=shop.env("ci")).stdout.strip()
    page.goto(f"{site.url}/jobs")
    sign_in(page, shop, "ci")
    theirs = card(page, "Waiting").locator("tr", has_text=waiting)
    expect(theirs).to_contain_text(re.compile("2 GPUs.*only qa or an administrator"))
    page.get_by_role("button", name=f"Cancel batch {batch}").first.click()
    expect(page.get_by_role("dialog")).to_contain_text("It has 1,234 jobs")
    page.get_by_role("button", name="Yes").click()
    expect(page.get_by_role("status")).to_contain_text(f"Cancelled {batch}")
    shop.run("cancel", waiting, env=shop.env("qa"))

    card(page, "Running").get_by_role("link", name=re.compile("^sh -c")).click()
    expect(card(page, "Details")).to_contain_text(f"'{MARKUP}' {'W' * 500}")
    expect(card(page, "Details")).to_contain_text(f"schedload-{running}.log on")
    expect(card(page, "Output").locator("pre")).to_have_text(f"rschedule logs -f {running}")
    page.get_by_role("button", name=f"Cancel job {running}").click()
    let_end("job")
    shop.run("wait", running)
    page.get_by_role("button", name="Yes").click()
    expect(page.get_by_role("status")).to_contain_text("had already ended")
    expect(card(page, "Details")).to_contain_text("succeeded")

    killed = shop.submit("ci", "--class=sim", "--", "sh", "-c", "kill -SEGV $$")
    page.goto(f"{site.url}/jobs/{killed}")
    expect(page.locator("h1")).to_contain_text("SIGSEGV")
    page.goto(f"{site.url}/jobs/{batch}")
    expect(card(page, "Details")).to_contain_text("1,234: ")
    page.goto(f"{site.url}/jobs/nope")
    expect(page.get_by_role("alert")).to_contain_text("there is no job or batch nope")


def test_every_finished_job_can_be_reached(cluster, page):
    noon = in_days(-3, 12).timestamp()
    jobs = [ended_job(number, noon + 600 * number) for number in range(250)]
    with closing(HistoryFile(state_file(cluster, "history.db"))) as file:
        file.write(jobs, [], 0, 1 << 30)
    cluster.start_chooser()
    page.goto(f"{Site(cluster).url}/jobs")
    rows = card(page, "Finished").locator("tbody tr")
    page.get_by_role("link", name="Show more").click()
    for first in 149, 49:
        page.get_by_role("link", name="Older").click()
        expect(rows.first).to_contain_text(jobs[first]["id"])
        expect(rows.first).to_be_in_viewport()
    expect(rows.last).to_contain_text(jobs[0]["id"])
    page.get_by_label("To", exact=True).fill(f"{in_days(-3, 0):%F}")
    expect(rows).to_have_count(72)
    page.get_by_label("Search jobs").fill("seed 71")
    expect(rows).to_contain_text([jobs[71]["id"]])


def test_where_answers_as_run_would(farm, page):
    farm.add_host("licence", fake=1)
    page.goto(f"{Site(farm).url}/where")
    expect(page.locator(".verdict")).to_contain_text("never run")
    farm.add_host("a")
    expect(page.locator(".verdict")).to_contain_text("start now, on a")
    page.get_by_label("CPUs").fill("2")
    page.get_by_label("Command").fill("source x")
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("status")).to_contain_text("Copied")
    copied = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    assert copied == ["rschedule", "run", "--cpus", "2", "--", "bash", "-c", "source x"]

    page.get_by_label("Match expression").fill("cpus > 1 and f(2)")
    page.keyboard.press("Enter")
    *_, line, caret = page.locator("#match-error").inner_text().splitlines()
    assert line[caret.index("^")] == "f"
    assert "mono" in page.locator("#match-error").evaluate("e => getComputedStyle(e).fontFamily")

    farm.start_reporter("mine", "reservable=1", "class_x=1", fake=False)
    farm.client().reserve("mine")
    page.goto(page.url.partition("?")[0] + "?class=x")
    expect(card(page, "Answer")).to_contain_text(
        re.compile("you have reserved mine.*1 is reserved")
    )
    expect(card(page, "Answer")).not_to_contain_text("--")


def test_a_host_and_the_farm_count_what_is_held_and_what_is_closed(farm, page):
    memory = {"mem_total": 64 * GB, "dynamic": {"mem_free": 60 * GB}}
    farm.add_host("big", 16, **memory)
    farm.add_host("full", 4, load_limit=0, **memory)
    for number in range(120):
        farm.add_host(f"node{number}")
    farm.client().best(host="big", cpus=14, mem="40G", hold_time="1h", comment="nightly")
    site = Site(farm)
    page.goto(f"{site.url}/hosts/big")
    expect(card(page, "Holds with no job")).to_contain_text(re.compile("nightly.*14.*40G"))
    expect(tile(page, "Memory free").locator("strong")).to_have_text("20G")
    expect(page.locator("main")).not_to_contain_text("No job is running")

    page.goto(site.url)
    expect(tile(page, "Hosts open")).to_contain_text("121 of 1221 at its limit")
    expect(tile(page, "Memory free").locator("strong")).to_have_text("20G")
    page.get_by_role("link", name="Next").click()
    expect(card(page, "Hosts").locator("tbody tr").first).to_be_in_viewport()
    page.get_by_role("link", name="Previous").click()
    expect(card(page, "Hosts").locator("tbody tr").first).to_be_in_viewport()
    page.get_by_label("State").select_option("limited")
    expect(page.locator(".tile strong")).to_have_text(["0 of 1", "0", "0"])


def test_gpus_can_be_found_and_are_back_soon_after_a_restart(cluster, page):
    cluster.start_chooser({"counters": {"vcs": 1, "matlab": 2}})
    fields = gpu_fields(("NVIDIA A100-PCIE-40GB", 40 * GB), T4, A100)
    cluster.start_reporter("gpu1", *(f"{name}={value}" for name, value in fields.items()))
    asked = "hold", "--gpu-model=T4", "--hold-time=1h", "--use=vcs"
    cluster.run(*asked, env={"LOGNAME": "ci"})
    site, gpus = Site(cluster), page.locator(".gpu")
    page.goto(f"{site.url}/gpus/")
    card(page, "GPUs").locator(".chip").get_by_role("link", name="ci").click()
    expect(gpus).to_have_text([re.compile("T4")])
    page.set_viewport_size(PHONE)
    page.goto(f"{site.url}/gpus")
    page.get_by_label("Size").select_option("40G")
    expect(gpus).to_have_text([re.compile("A100")] * 2)
    expect(gpus.first).to_be_in_viewport()
    page.get_by_label("Size").select_option("")
    page.get_by_label("Search").fill("held")
    expect(gpus).to_have_text([re.compile("T4")])
    page.get_by_label("Search").fill("matlab")
    expect(card(page, "Licences").locator("td.name")).to_have_text(["matlab"])
    expect(card(page, "Licences").locator("td.name")).to_be_in_viewport()

    page.goto(f"{site.url}/gpus")
    expect(gpus).to_have_count(3)
    cluster.chooser.kill()
    time.sleep(4)
    cluster.chooser.start()
    cluster.await_hosts("gpu1")
    cluster.run("drain", "--host", "gpu1")
    # A page whose poll had waited for the restart used to rest for 40 s, beyond this wait.
    expect(page.locator(".gpu.closed")).to_have_count(2)


def test_booking_gives_one_true_message(farm, page):
    farm.start_reporter("n1", "reservable=1")
    site, client, notice = Site(farm), farm.client(), page.get_by_role("status")
    page.set_viewport_size(PHONE)
    page.goto(f"{site.url}/reservations")

    def fill(day):
        page.get_by_label("Host", exact=True).fill("n1")
        page.get_by_label("From").fill(typed(in_days(day, 9)))
        page.get_by_label("Until").fill(typed(in_days(day, 12)))

    fill(2)
    page.get_by_role("button", name="Book", exact=True).dblclick(delay=300)
    expect(notice).to_contain_text("Booked n1")
    expect(page.get_by_role("alert")).to_have_count(0)
    fill(2)
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("is booked then")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    expect(notice).to_be_empty()

    def lose_the_reply(route):
        route.fetch()
        route.fulfill(body="")

    page.route("**/api/v1/reservations", lose_the_reply)
    fill(3)
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("may or may not have been done")
    assert len(client.reservations()) == 2

    farm.add_host("plain")
    page.goto(f"{site.url}/hosts/plain")
    page.get_by_role("link", name="Drain").click()
    page.get_by_label("Comment").press("Enter")
    expect(notice).to_contain_text("Drained plain")
    assert client.reservations(host="plain")[0]["kind"] == "drain"


def test_a_short_booking_can_be_found_read_and_changed(farm, page):
    fields = (f"{name}={value}" for name, value in gpu_fields(A100).items())
    farm.start_reporter("g1", "reservable=1", *fields)
    client, start = farm.client(), in_days(2, 9)
    (made,) = client.reserve("g1", "timing", "30m", start=start)
    client.reserve("g1", start=in_days(2, 15), duration="1h")
    page.goto(f"{Site(farm).url}/reservations?q=a100")
    expect(card(page, "Now and to come").locator("tbody tr")).to_have_count(2)
    caption = page.locator(".captions").get_by_role("button", name=re.compile("09:00 to 09:30"))
    caption.click()
    page.keyboard.press("Escape")
    expect(page.get_by_label("Comment")).to_have_value("")
    caption.click()
    page.get_by_label("Until").fill(typed(in_days(2, 16)))
    page.get_by_label("Comment").fill("-20% clock")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("nothing is changed")
    assert client.reservations()[0] == made
    page.get_by_label("Until").fill(typed(in_days(2, 14)))
    page.get_by_role("button", name="Save").click()
    expect(page.locator(".captions")).to_contain_text(re.compile("09:00 to 14:00.* · -20% clock"))
    wanted = {"until": in_days(2, 14).timestamp(), "comment": "-20% clock"}
    assert client.reservations()[0] == made | wanted


def test_use_can_be_sorted_and_has_true_figures_and_units(cluster, page):
    sums, end = Sums(), time.time() - 7200

    def add(subjects, **levels):
        sums.add_levels(subjects, end - 3600, end, levels)

    for number in range(20):
        add([("user", f"u{number}", ""), FARM], cpu_held=number + 2, cpu_unused=number % 7)
    add([("user", "trainer", ""), FARM], cpu_held=1, gpu_held=8)
    add([("licence", "measured", ""), FARM], licence_total=5, licence_used=4)
    add([("licence", "unmeasured", ""), FARM], licence_total=15)
    with closing(UsageFile(state_file(cluster, "usage.db"))) as file:
        write(file, sums, time.time())
    cluster.start_chooser()
    page.goto(f"{Site(cluster).url}/usage")
    names = card(page, "Who used it").locator("td.name")
    expect(names).to_have_count(21)
    expect(tile(page, "Licence hours held")).to_contain_text("80% of those that are measured")
    page.locator("th").get_by_role("link", name="GPU hours").click()
    expect(names.first).to_have_text("trainer")
    page.get_by_label("Sort by").select_option("-cpu_unused")
    expect(names.first).to_have_text(re.compile("u6|u13"))

    files = {}
    for title in "Over time", "Who used it":
        with page.expect_download() as download:
            card(page, title).get_by_role("link", name="CSV").click()
        files[download.value.suggested_filename] = download.value.path().read_text("utf-8-sig")
    rows = {row["name"]: row for row in csv.DictReader(files["usage-by-user.csv"].splitlines())}
    assert len(files) == 2 and float(rows["trainer"]["gpu_held (GPU hours)"]) == pytest.approx(8)

    page.get_by_label("From").fill(f"{in_days(5, 0):%F}")
    expect(page.get_by_role("alert")).to_contain_text("in the future")


def test_notices_forms_and_signing_out(secure, page):
    cluster, token = secure.cluster, secure.slcreds("add", "ci")
    cluster.start_reporter("n1", "reservable=1")
    site, notice = Site(cluster, "--public"), page.get_by_role("status")
    page.goto(f"{site.url}/reservations")
    page.get_by_role("button", name="Sign in").click()
    page.keyboard.press("Escape")
    expect(page.get_by_label("Link or token")).to_have_count(0)
    page.get_by_role("button", name="Sign in").click()
    page.keyboard.type(token + "\n")
    page.get_by_label("Host", exact=True).fill("n1")
    page.keyboard.press("Enter")
    expect(notice).to_contain_text("Booked")
    expect(notice).to_be_empty()

    cluster.chooser.kill()
    confirm(page, page.get_by_role("button", name="Release n1"))
    expect(notice).to_contain_text("No answer came")
    cluster.chooser.start()
    expect(notice).to_be_empty()

    page.route("**/live/sign-out", lambda route: route.fulfill(body=""), times=1)
    page.get_by_role("button", name="Sign out").click()
    expect(notice).to_contain_text("still signed in")
    secure.slcreds("revoke", "ci")
    expect(page.get_by_role("button", name="Sign in")).to_be_visible()
    expect(notice).to_be_empty()

    response = page.goto(f"{site.url}/nowhere")
    expect(page.locator("h1")).to_have_text("No such page")
    assert response.status == 404 and "404" in page.errors.pop()


def test_every_listing_has_a_page(idle_shop, page):
    shop = idle_shop.start(credentials=False)
    shop.run("run", "--class=sim", "--", "true", MARKUP)
    eventually(shop.client.history)
    page.goto(f"{Site(shop.cluster).url}/lists")
    expect(page.locator("dt").first).to_be_visible()
    for name in page.locator("dt").all_inner_texts():
        page.locator("dt").get_by_role("link", name=name, exact=True).click()
        expect(page.get_by_role("link", name="CSV")).to_be_visible()
        if name == "history":
            expect(page.locator("tbody")).to_contain_text(MARKUP)
        page.go_back()


def test_the_jobs_page_promotes_and_shows_progress_and_a_spool_that_is_away(idle_shop, page):
    shop = idle_shop.start(credentials=True)
    site = Site(shop.cluster)
    first = shop.submit("ci", *SEAT, "--array", "1-2", "--", *gated("job"))
    last = shop.submit("ci", *SEAT, "--", "true")
    after = shop.submit("ci", "--after", first, "--", "true")
    page.goto(f"{site.url}/jobs")
    sign_in(page, shop, "ci")
    waiting = card(page, "Waiting")
    expect(waiting.locator("tr", has_text=after)).to_contain_text(f"for {first} to succeed")
    expect(card(page, "Running")).to_contain_text("Its batch has 2 jobs: 1 running, 1 waiting")
    page.get_by_role("button", name=f"Promote {last}").click()
    expect(waiting.locator("tbody tr").first).to_contain_text(last)
    kill(process_of(own_spool()))
    expect(card(page, "Running")).to_contain_text(re.compile(r"spool on \S+ has been away since"))
