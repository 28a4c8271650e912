// A week's calendar in the viewer's zone, and its bookings as a list.

import { confirmButton, mayChange } from "../actions.js";
import { h } from "../dom.js";
import { DAY, HOUR, clock, counted, day, inputValue, midnight, now, number, shortModel, time, zone } from "../format.js";
import { search, whose } from "../forms.js";
import { state, withParams } from "../state.js";
import { badge, empty, hostLink, isFiltered, section, someOf, table } from "../widgets.js";
import { bookingForm, clear, edit, fillIn, mayBook } from "./booking_form.js";

const DAYS = 7;
const WORKING_DAY = ["09:00", "17:00"];
const dateOf = (seconds) => inputValue(seconds).slice(0, 10);
const midnights = (params) => Array.from({ length: DAYS + 1 }, (_, later) => midnight(params.start, later));
const mayEdit = (row) => (row.kind === "drain" ? state.viewer.admin : mayChange(row.user));
const ending = (row) => (row.until ? time(row.until) : "no end");
const describe = (row) => `${row.user}, ${row.from ? time(row.from) : "now"} to ${ending(row)}${row.comment ? `: ${row.comment}` : ""}`;

function releaseButton(row) {
  const isDrain = row.kind === "drain";
  return mayEdit(row) && confirmButton({
    label: isDrain ? "Undrain" : "Release", what: row.hostname, detail: describe(row), method: "DELETE",
    path: `reservations/${encodeURIComponent(row.id)}`, done: `${isDrain ? "Undrained" : "Released"} ${row.hostname}.`,
  });
}

// Only this page has the form.
const changeButton = (row) => mayEdit(row) && state.page.close &&
  h("button.small", { onclick: () => edit(row), "aria-label": `Change ${row.hostname}` }, "Change");

const COLUMNS = [
  { title: "Host", kind: "name main", cell: (row) => hostLink(row.hostname) },
  { title: "Kind", cell: (row) => badge(row.kind, row.kind === "drain" ? "drained" : "reserved") },
  { title: "User", cell: (row) => row.user },
  { title: "From", cell: (row) => row.from && time(row.from) },
  { title: "Until", cell: ending },
  { title: "Comment", kind: "wrap", cell: (row) => [row.comment, row.running.length > 0 &&
    h("small", `still running there: ${[...new Set(row.running.map((one) => one.user))].join(", ")}`)] },
  { title: "", kind: "actions", cell: (row) => [changeButton(row), releaseButton(row)] },
];
export const bookingTable = (rows) => table(COLUMNS, rows, (row) => `${row.id} ${row.hostname}`);

function choose(hostname, start) {
  const [from, until] = WORKING_DAY.map((at) => `${dateOf(start)}T${at}`);
  fillIn({
    host: hostname,
    from: from > inputValue(now()) ? from : "",
    until: until > inputValue(now() + HOUR) ? until : inputValue(now() + 4 * HOUR),
  });
}

function calendar(lanes, days, viewer) {
  // Each day is as wide as the others, though the clocks may change in it.
  function place(seconds) {
    const index = days.findLastIndex((start) => start <= seconds);
    if (index < 0 || index === DAYS) return index < 0 ? 0 : 100;
    return (100 * (index + (seconds - days[index]) / (days[index + 1] - days[index]))) / DAYS;
  }
  // The form does all that these do, so they are left out of the tab order.
  const cell = (lane, start, index) => h("button.day", {
    tabindex: -1, disabled: !mayBook(viewer) || days[index + 1] < now(), onclick: () => choose(lane.hostname, start),
    "aria-label": `Choose ${lane.hostname} on ${day(start)}`,
  });
  const label = (row) => [row.kind === "drain" ? "drain" : row.user, row.comment && ` · ${row.comment}`];
  const booking = (row, props, ...words) => h(mayEdit(row) ? "button.booking" : "span.booking", {
    key: row.id, title: describe(row), onclick: mayEdit(row) ? () => edit(row) : null,
    class: row.kind === "drain" ? "drained" : row.user === viewer.user ? "mine" : "reserved", ...props,
  }, words);
  const [left, right] = [(row) => place(row.from), (row) => place(row.until ?? Infinity)];
  const block = (row) => booking(row, { tabindex: -1, style: `left: ${left(row)}%; width: ${right(row) - left(row)}%` }, label(row));
  // A block of under a day is too narrow for its words, so they stand below it too.
  const isShort = (row) => right(row) - left(row) < 100 / DAYS;
  const span = (row) => `${time(row.from)} to ${row.until && row.until - row.from < DAY ? clock(row.until) : ending(row)}`;
  const caption = (row) => booking(row, {}, `${span(row)} · `, label(row));
  const about = (lane) => (lane.gpus ? `${lane.gpus} × ${shortModel(lane.gpu_model) || "GPU"}` : lane.cpus && counted(lane.cpus, "CPU"));
  const present = days[0] <= now() && now() < days[DAYS] && h("i.now", { style: `left: ${place(now()).toFixed(1)}%` });
  return h("div.scroll", h("div.calendar",
    h("div.lane", h("div.who"), h("div.days", days.slice(0, DAYS).map((start) =>
      h("span.date", { class: start === midnight() && "today" }, day(start))))),
    lanes.map((lane) => h("div.lane", { key: lane.hostname },
      h("div.who", hostLink(lane.hostname), h("small", about(lane))),
      h("div.days", days.slice(0, DAYS).map((start, index) => cell(lane, start, index)), lane.bookings.map(block), present),
      lane.bookings.some(isShort) && h("div.captions", lane.bookings.filter(isShort).map(caption))))));
}

export default {
  title: "Reservations",
  live: "/live/reservations",
  every: 2000,
  query: ({ params }) => ({ ...params, from: midnights(params)[0], until: midnights(params)[DAYS] }),
  close({ own }) {
    const isOpen = own.edited || own.error;
    if (isOpen) clear();
    return isOpen;
  },
  head: (current) => [
    h("h1", "Reservations"), search("Search host, GPU or user"), whose(), bookingForm(current),
    current.viewer?.credentials && !mayBook(current.viewer) && h("p.muted.wide", "Sign in to book a host."),
  ],
  body({ data: { lanes, bookings }, params, viewer }) {
    const week = (words, start) => h("a.button.small", { key: words, href: withParams({ start }) }, words);
    const shifted = (days) => dateOf(midnight(params.start, days));
    const isAhead = midnight(params.start) > midnight(); // Bookings that have ended are not kept.
    const weeks = h("span.row", `Times are in ${zone}`,
      isAhead && week("Earlier", shifted(-DAYS)), params.start && week("Today", null), week("Later", shifted(DAYS)));
    const none = isFiltered("q", "user") ? "Nothing matches." : ["No host can be booked. Give a host's reporter the field ", h("code", "reservable=1"), "."];
    return [
      section("Calendar", weeks, lanes.count ? someOf("hosts", lanes, (rows) => calendar(rows, midnights(params), viewer)) : empty(none)),
      section("Now and to come", number(bookings.count),
        bookings.count ? someOf("bookings", bookings, bookingTable) : empty("There are no reservations or drains.")),
    ];
  },
};
