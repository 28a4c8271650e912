"""The pages in headless Chromium, against real daemons. Any console error fails a test."""

import csv
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from tests.daemons import PATIENCE, eventually
from tests.jobs.lab import SEAT, gated, started
from tests.secure import Secure
from tests.web.conftest import HERE
from tests.web.site import ZONE, Site, link_for

pytestmark = pytest.mark.slow(needs="chromium")

MARKUP = '<img src=x onerror="console.error(1)">'
PAGES = ("/", "/hosts/gpu1", "/gpus", "/jobs", "/where", "/reservations", "/usage", "/lists/ps")


def expect(subject):
    # The quick tier collects this file too, and has no playwright.
    from playwright import sync_api

    sync_api.expect.set_options(timeout=1000 * PATIENCE)
    return sync_api.expect(subject)


def card(page, title):
    return page.locator("section").filter(has=page.get_by_role("heading", name=title, exact=True))


def follow(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name, exact=True).press("Enter")


def sign_in(page, shop, user):
    if token := shop.tokens[user]:
        page.get_by_label("Link or token").fill(token)
    else:
        page.get_by_title("Change your name").click()
        page.get_by_label("User name").fill(user)
    page.keyboard.press("Enter")
    expect(page.locator(".account")).to_contain_text(user)


def confirm(page, button):
    """By keyboard. The dialog opens on the button that changes nothing."""
    button.press("Enter")
    expect(page.get_by_role("dialog").get_by_role("heading")).to_be_in_viewport()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")


def check_farm(page, shop):
    names = card(page, "Hosts").locator("td.name")
    expect(names).to_have_count(2)
    page.locator("th").get_by_role("link", name="GPUs").click()
    expect(names).to_have_text([HERE, "gpu1"])
    page.locator("th").get_by_role("link", name="GPUs").click()
    expect(names).to_have_text(["gpu1", HERE])
    page.get_by_label("Class").select_option("sim")
    expect(names).to_have_text([HERE])
    page.reload()
    expect(names).to_have_text([HERE])
    page.get_by_label("Class").select_option("")

    # A change arrives by itself, and leaves what is being typed alone.
    page.locator("main").press("/")
    page.keyboard.type("onerr")
    expect(page.locator("main")).to_contain_text("No host matches")
    shop.run("reserve", "--host", "gpu1", "--comment", MARKUP, env=shop.env("qa"))
    expect(card(page, "Hosts").locator("tbody tr")).to_contain_text([f"qa: {MARKUP}"])
    page.keyboard.type("or")
    expect(page).to_have_url(re.compile("q=onerror"))
    shop.run("release", "--host", "gpu1", env=shop.env("qa"))


def check_host(page, site):
    page.goto(f"{site.url}/hosts/{HERE}")
    expect(card(page, "Running")).to_contain_text(MARKUP)
    expect(card(page, "Fields").locator("div", has_text="class_sim")).to_have_text("class_sim1")
    expect(card(page, "Use").get_by_role("img", name=re.compile("^CPUs.* held"))).to_be_visible()
    page.goto(f"{site.url}/hosts/%3Cb%3E%zz")
    expect(page.get_by_role("alert")).to_contain_text("unknown host <b>%zz")


def check_gpus(page, shop):
    follow(page, "GPUs & licences")
    expect(card(page, "Licences").locator("tbody tr")).to_contain_text(["0 of 1 free1ci 1"])
    expect(card(page, "GPUs")).to_contain_text("2 free of 2")
    shop.run("hold", "--gpu-mem=20G", "--hold-key=g", "--hold-time=1h", env=shop.env("qa"))
    expect(page.locator(".gpu.held")).to_contain_text(re.compile("A100.*qa"))
    page.get_by_label("Only free").press("Space")
    expect(page.locator(".gpu")).to_contain_text(["Tesla T4"])
    expect(page.locator(".gpu")).to_have_count(1)


def check_where(page, shop):
    follow(page, "Where would this run?")
    expect(page.locator(".verdict")).to_contain_text("It would start now")
    for label, text, words in [
        ("Memory", "lots", "must be a size"),
        ("Licences", "vsc", "unknown counter"),
        ("Host", "nowhere", "unknown host"),
    ]:
        page.get_by_label(label, exact=True).fill(text)
        page.get_by_role("button", name="Explain").click()
        expect(page.get_by_role("alert")).to_contain_text(words)
        expect(page.get_by_label(label, exact=True)).to_be_focused()
        expect(page.locator("[aria-invalid]")).to_have_value(text)
        page.get_by_label(label, exact=True).fill("")
    page.get_by_label("GPU model").fill("A100")
    page.get_by_label("Match expression").fill("osname != 'a; b'")
    page.get_by_label("Command").fill("echo '$(x)' ;")
    page.keyboard.press("Enter")
    expect(page.locator(".verdict")).to_contain_text("It would wait")
    page.reload()
    expect(card(page, "Answer")).to_contain_text("Near miss: gpu1")
    shop.run("hold_release", "g", env=shop.env("qa"))
    expect(page.locator(".verdict")).to_contain_text("It would start now, on gpu1")
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("status")).to_contain_text("Copied")
    assert shlex.split(page.evaluate("navigator.clipboard.readText()")) == [
        *("rschedule", "run", "--gpu-model", "A100", "--match", "osname != 'a; b'"),
        *("--", "bash", "-c", "echo '$(x)' ;"),
    ]


def check_jobs(page, shop, running, waiting):
    follow(page, "Jobs")
    expect(card(page, "Waiting").locator("tbody tr")).to_contain_text(["waiting for a vcs licence"])
    expect(card(page, "Running")).to_contain_text(MARKUP)
    others = page.get_by_role("button", name=f"Cancel job {waiting}")
    expect(others).to_have_count(0 if shop.tokens["ci"] else 1)
    confirm(page, page.get_by_role("button", name=f"Cancel job {running}"))
    expect(card(page, "Finished").locator("tr", has_text=running)).to_contain_text(
        "cancelled by ci"
    )
    expect(card(page, "Finished").locator("tr", has_text=waiting)).to_contain_text("exit 3")
    page.get_by_label("Only mine").check()
    expect(card(page, "Finished").locator("tbody tr")).to_have_count(1)


def check_reservations(page, shop):
    follow(page, "Reservations")
    day = (datetime.now(ZoneInfo(ZONE)) + timedelta(days=3)).date()
    page.locator(".lane", has_text="gpu1").locator("button.day").nth(3).click()
    page.get_by_label("Comment").fill(MARKUP)
    skipped = "2033-03-13T02:30"
    for until, words in (skipped, "no such time"), (f"{day}T08:00", f"after the start, {day:%a}"):
        page.get_by_label("From").fill(f"{day}T09:00")
        page.get_by_label("Until").fill(until)
        page.get_by_label("Comment").press("Enter")
        expect(page.locator("#until-error")).to_contain_text(words)
        expect(page.get_by_label("Comment")).to_have_value(MARKUP)
    expect(page.locator("#until-error")).to_contain_text("09:00")
    page.get_by_label("Until").fill(f"{day}T17:00")
    page.get_by_role("button", name="Book").click()
    expect(page.locator(".days .booking.mine")).to_have_text(f"ci · {MARKUP}")
    expect(card(page, "Now and to come")).to_contain_text(re.compile("09:00.*17:00"))
    (row,) = shop.client.reservations()
    assert row["from"] == datetime(*day.timetuple()[:3], 9, tzinfo=ZoneInfo(ZONE)).timestamp()
    confirm(page, page.get_by_role("button", name="Release gpu1"))
    expect(card(page, "Now and to come")).to_contain_text("There are no reservations")

    if shop.tokens["admin"]:
        expect(page.get_by_role("button", name="Drain")).to_have_count(0)
        page.get_by_role("button", name="Sign out").click()
        sign_in(page, shop, "admin")
    page.get_by_label("Host", exact=True).fill("gpu1")
    page.get_by_label("Kind").select_option("drain")
    page.get_by_role("button", name="Drain", exact=True).click()
    expect(page.locator(".days .booking.drained")).to_be_visible()
    assert shop.client.get_host("gpu1").get("drained")
    confirm(page, page.get_by_role("button", name="Undrain gpu1"))
    eventually(lambda: not shop.client.get_host("gpu1").get("drained"))


def check_usage(page):
    follow(page, "Use")
    expect(card(page, "Who used it").locator("td.name")).to_have_text(["ci", "qa"])
    expect(page.get_by_role("img", name=re.compile("^Licence vcs"))).to_be_visible()
    page.get_by_label("Group by").select_option("app")
    expect(card(page, "Who used it")).to_contain_text("=1+1")
    with page.expect_download() as download:
        card(page, "Who used it").get_by_role("link", name="CSV").click()
    rows = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
    assert float({row["name"]: row for row in rows}["'=1+1"]["licence_held (licence hours)"]) > 0
    page.get_by_role("link", name="=1+1").click()
    expect(page.get_by_role("img", name=re.compile("^Licences"))).to_be_visible()


def test_every_page(shop, page):
    site = Site(shop.cluster)
    command = *gated("job"), MARKUP, "W" * 700
    running = shop.submit("ci", *SEAT, "--cpus=8", "--app==1+1", "--", *command)
    started("job")
    waiting = shop.submit("qa", *SEAT, "--", "sh", "-c", "exit 3")
    page.goto(site.url)
    if shop.tokens["ci"]:
        page.get_by_label("Link or token").fill("mistyped")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("unknown or revoked")
    sign_in(page, shop, "ci")
    check_farm(page, shop)
    check_host(page, site)
    check_gpus(page, shop)
    shop.run("set_const", "fake=0", "--host=gpu1", env=shop.env("admin"))
    check_where(page, shop)
    shop.run("set_const", "fake=1", "--host=gpu1", env=shop.env("admin"))
    check_jobs(page, shop, running, waiting)
    check_reservations(page, shop)
    check_usage(page)

    page.set_viewport_size({"width": 360, "height": 700})
    for path in PAGES:
        page.goto(site.url + path)
        expect(page.locator(".body")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
        assert page.locator("main img").count() == 0
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert max(map(int, re.findall(r"\d+", background))) < 50


def check_text_and_place_are_kept(page, site):
    page.set_viewport_size({"width": 360, "height": 500})
    page.goto(f"{site.url}/reservations")
    expect(page.locator("form.booking")).to_contain_text("in the name of")
    page.get_by_label("Comment").fill("typed")
    page.get_by_title("Change your name").press("Enter")
    page.keyboard.type("ci\n")
    expect(page.locator("main")).to_be_focused()
    expect(page.get_by_label("Comment")).to_have_value("typed")

    follow(page, "Farm")
    page.locator("td.name a").click()
    expect(card(page, "Fields")).to_be_visible()
    page.go_back()
    expect(page.locator("td.name a")).to_be_in_viewport()

    follow(page, "Where would this run?")
    page.get_by_label("CPUs").fill("100000")
    page.keyboard.press("Enter")
    expect(page.locator(".verdict.failed")).to_be_in_viewport()
    expect(page.locator(".verdict.failed")).to_contain_text("no host can ever take this request")


def test_on_a_phone_with_a_waiting_hold_and_odd_addresses(farm, page):
    farm.add_host("a")
    site = Site(farm)
    check_text_and_place_are_kept(page, site)
    site.ask("POST", "drains", {"host": "a"}, status=201)
    with ThreadPoolExecutor() as pool:
        request = {"comment": "nightly", "wait": PATIENCE, "hold_time": "1h"}
        pool.submit(site.ask, "POST", "holds", request)
        page.goto(f"{site.url}/jobs")
        expect(card(page, "Waiting")).to_contain_text("nightly")
        expect(page.locator("td.reason")).to_contain_text("drained")
        expect(card(page, "Waiting")).not_to_contain_text("Nothing")
        site.ask("DELETE", f"reservations/{site.json('reservations')[0]['id']}", status=200)
    expect(card(page, "Holds with no job")).to_contain_text("nightly")

    eventually(lambda: site.json("usage?by=user"))
    page.goto(f"{site.url}/usage?by=&name=nobody")
    expect(card(page, "Over time")).to_contain_text("Nothing")
    page.goto(f"{site.url}/usage?last=2020-01-31")
    expect(page.locator(".body")).to_contain_text("no samples")


def test_the_map_of_a_large_farm_leads_to_the_host_that_is_pointed_at(farm, page):
    for number in range(160):
        farm.add_host(f"node{number}")
    farm.client().drain("node123")
    page.goto(Site(farm).url)
    box = page.locator(".map.dense path.drained").bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    expect(page.locator("h1")).to_contain_text("node123")


def test_an_empty_farm_a_lost_chooser_a_guest_and_a_revoked_token(secure, page):
    cluster, site = secure.cluster, Site(secure.cluster, "--public")
    page.goto(site.url)
    expect(page.locator("main")).to_contain_text("No host is reporting")
    for name, words in [
        ("GPUs & licences", "No host reports a GPU"),
        ("Jobs", "Nothing is running"),
        ("Where would this run?", "no host is reporting"),
        ("Use", "no samples|Nothing was held"),
        ("Reservations", "Sign in to book"),
        ("Farm", "No host is reporting"),
    ]:
        follow(page, name)
        expect(page.locator("main")).to_contain_text(re.compile(words))
    page.get_by_role("button", name="Sign in").click()
    page.keyboard.type(secure.slcreds("add", "ci") + "\n")
    expect(page.locator(".account")).to_contain_text("ci")
    cluster.start_reporter("a")
    expect(page.locator("td.name")).to_have_text(["a"])

    def check_stale_until(recover, words):
        expect(page.get_by_role("alert")).to_contain_text(words)
        expect(page.locator(".pulse")).to_have_text("Not live")
        expect(page.locator(".body.stale")).to_contain_text("Hosts open")
        recover()
        expect(page.locator(".pulse")).to_have_text("Live")
        expect(page.locator(".stale")).to_have_count(0)

    cluster.chooser.kill()
    check_stale_until(cluster.chooser.start, "The chooser is not answering")
    secure.slcreds("revoke", "ci")
    expect(page.get_by_role("button", name="Sign in")).to_be_visible()
    expect(page.locator("td.name")).to_have_text(["a"])
    site.daemon.freeze()
    check_stale_until(site.daemon.thaw, "The figures below are from")


def test_a_link_signs_in_once_and_leaves_no_trace(secure, page):
    cluster, token, addresses = secure.cluster, secure.slcreds("add", "ci"), []
    site, account = Site(cluster), page.locator(".account")
    page.on("request", lambda request: addresses.append(request.url + str(request.headers)))

    def history():
        entries = page.context.new_cdp_session(page).send("Page.getNavigationHistory")["entries"]
        return [entry["url"] for entry in entries]

    page.goto(link := link_for(site, cluster, token))
    expect(account).to_contain_text("ci")
    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("pre")).to_have_text(f"rschedule login --web {site.url}")

    # A used link, in the tab that shows the site, and in a new one.
    for _ in range(2):
        page.goto(link)
        expect(page.get_by_role("alert")).to_contain_text("has been used")
        assert page.url == f"{site.url}/" and not [url for url in history() if "link" in url]
        page.goto("about:blank")

    page.goto(f"{site.url}/jobs")
    page.get_by_label("Link or token").fill(secure.tokens["client"])
    page.keyboard.press("Enter")
    expect(page.locator(".banner")).to_contain_text("may only look")
    page.get_by_role("button", name="Sign in").click()
    page.keyboard.type(link_for(site, cluster, token) + "\n")
    expect(account).to_contain_text("ci")
    page.goto(link_for(site, cluster, secure.tokens["admin"]).replace("/#", "/jobs#"))
    expect(account).to_contain_text("admin")
    assert not [address for address in addresses if "slt_" in address]


def test_the_form_asks_for_a_name_where_stated_ones_are_trusted(cluster, page):
    secure = Secure(cluster, settings={"trust_stated_names": True})
    page.goto(Site(cluster).url)
    page.get_by_label("Link or token").fill(secure.tokens["client"])
    page.keyboard.press("Enter")
    expect(page.get_by_label("User name")).to_be_focused()
    page.keyboard.type("ci\n")
    expect(page.locator(".account")).to_contain_text("ci")
