"""The booking form asks before it replaces the viewer's present reservation."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from tests.web.site import ZONE, Site
from tests.web.test_pages import expect

pytestmark = pytest.mark.slow(needs="chromium")


def test_the_form_asks_before_it_replaces_a_reservation(farm, page):
    for name in "n1", "n2":
        farm.start_reporter(name, "reservable=1")
    client, dialog = farm.client(), page.get_by_role("dialog")
    week = client.reserve("n1", "the week", "5d")
    page.goto(Site(farm).url + "/reservations")

    def book(host, **hours):
        page.get_by_label("Host", exact=True).fill(host)
        for label, later in hours.items():
            moment = datetime.now(ZoneInfo(ZONE)) + timedelta(hours=later)
            # The hour in which clocks change may come twice, or never.
            moment = moment.replace(hour=4) if 0 < moment.hour < 4 else moment
            page.get_by_label(f"{label} (empty").fill(f"{moment:%Y-%m-%dT%H:%M}")
        page.get_by_role("button", name="Book", exact=True).click()

    book("n1", From=24 * 6, Until=24 * 7)
    expect(page.get_by_text("Booked n1.")).to_be_visible()
    book("n[1-2]", Until=5)
    expect(dialog).to_contain_text("Replace your reservation of n1?")
    dialog.get_by_role("button", name="Keep it").click()
    expect(page.get_by_label("Host", exact=True)).to_have_value("n[1-2]")
    assert client.reservations(host="n1")[:1] == week and not client.reservations(host="n2")

    book("n[1-2]")
    dialog.get_by_role("button", name="Yes, replace").click()
    expect(page.get_by_text("(the week), and ends sooner")).to_be_visible()
    first, second = (client.reservations(host=name)[0]["until"] for name in ("n1", "n2"))
    assert first == second < week[0]["until"]
