// A week's calendar in the viewer's zone, and the form that books or drains.

import { ask, change, confirmButton, mayChange } from "../actions.js";
import { h } from "../dom.js";
import { HOUR, counted, day, inputValue, midnight, now, number, shortModel, time, zone } from "../format.js";
import { field, formError, formValues, search, showFault, whose } from "../forms.js";
import { request, url } from "../server.js";
import { redraw, state, withParams } from "../state.js";
import { badge, empty, hostLink, isFiltered, section, someOf, table } from "../widgets.js";

const DAYS = 7;
const MOST_NAMED = 5;
const WORKING_DAY = ["09:00", "17:00"];
const dateOf = (seconds) => inputValue(seconds).slice(0, 10);
const midnights = (params) => Array.from({ length: DAYS + 1 }, (_, later) => midnight(params.start, later));
const mayBook = (viewer) => Boolean(viewer?.user);
const ending = (row) => (row.until ? time(row.until) : "no end");
const describe = (row) => `${row.user}, ${row.from ? time(row.from) : "now"} to ${ending(row)}${row.comment ? `: ${row.comment}` : ""}`;

function releaseButton(row) {
  const isDrain = row.kind === "drain";
  return (isDrain ? state.viewer.admin : mayChange(row.user)) && confirmButton({
    label: isDrain ? "Undrain" : "Release", what: row.hostname, detail: describe(row), method: "DELETE",
    path: `reservations/${encodeURIComponent(row.id)}`, done: `${isDrain ? "Undrained" : "Released"} ${row.hostname}.`,
  });
}

const COLUMNS = [
  { title: "Host", kind: "name main", cell: (row) => hostLink(row.hostname) },
  { title: "Kind", cell: (row) => badge(row.kind, row.kind === "drain" ? "drained" : "reserved") },
  { title: "User", cell: (row) => row.user },
  { title: "From", cell: (row) => row.from && time(row.from) },
  { title: "Until", cell: ending },
  { title: "Comment", kind: "wrap", cell: (row) => [row.comment, row.running.length > 0 &&
    h("small", `still running there: ${[...new Set(row.running.map((one) => one.user))].join(", ")}`)] },
  { title: "", kind: "actions", cell: releaseButton },
];
export const bookingTable = (rows) => table(COLUMNS, rows, (row) => `${row.id} ${row.hostname}`);

// Seconds since 1970, or undefined if it is empty. It throws an error as the server gives one.
function moment(input) {
  const fault = (message) => ({ field: input.name, message });
  if (input.validity.badInput) throw fault("give both the date and the time");
  if (!input.value) return undefined;
  const seconds = new Date(input.value) / 1000;
  if (Number.isNaN(seconds) || inputValue(seconds) !== input.value) throw fault(`there is no such time in ${zone}`);
  if (inputValue(seconds + HOUR) === input.value) throw fault("the clocks go back then, so that time comes twice");
  return seconds;
}

// The hosts on which this would replace the viewer's present reservation.
async function replacedBy({ host, from }) {
  if (!host || from > now()) return [];
  const { answer, error } = await request("GET", url("/api/v1/hosts", { host, mine: 1 }));
  if (error) throw error;
  return answer;
}

function askToReplace(hosts, { until }, proceed) {
  const end = (seconds) => (seconds ? `until ${time(seconds)}` : "with no end");
  const had = hosts.slice(0, MOST_NAMED).map((one) => `${one.hostname} ${end(one.reserved_until)}`);
  if (hosts.length > MOST_NAMED) had.push(`and ${number(hosts.length - MOST_NAMED)} more`);
  ask({
    label: "Replace",
    what: `your reservation of ${hosts.length > 1 ? counted(hosts.length, "host") : hosts[0].hostname}`,
    detail: `You have ${had.join(", ")}. The new reservation would take its place, ${end(until)}.`,
  }, proceed);
}

function submit(event) {
  event.preventDefault();
  book(event.target, { isDrain: event.submitter?.name === "drain" });
}

async function book(form, { isDrain, mayReplace }) {
  if (state.own.isBooking) return;
  state.own.isBooking = true;
  try {
    const body = { ...formValues(form), from: moment(form.elements.from), until: moment(form.elements.until) };
    const done = `${isDrain ? "Drained" : "Booked"} ${body.host}.`;
    const replaced = isDrain || mayReplace ? [] : await replacedBy(body);
    state.own.error = undefined;
    if (replaced.length) askToReplace(replaced, body, () => book(form, { mayReplace: true }));
    else state.own.error = await change("POST", isDrain ? "drains" : "reservations", body, done);
    if (!replaced.length && !state.own.error) form.reset();
  } catch (error) {
    state.own.error = error;
  }
  if (state.own.error?.status === 404) state.own.error.field = "host";
  state.own.isBooking = false;
  redraw();
  showFault(form);
}

function form({ params, viewer, data, own: { error } }) {
  return h("form.card.grid.booking", { key: "booking", onsubmit: submit, novalidate: true, hidden: !mayBook(viewer) },
    field("Host", "host", error, { value: params.host, list: "hosts", placeholder: "a name, or node[01-04]" }),
    field("From (empty is now)", "from", error, { type: "datetime-local" }),
    field("Until (empty is no end)", "until", error, { type: "datetime-local" }),
    field("Comment", "comment", error),
    h("div.row.buttons", h("button.primary", "Book"), viewer?.admin && h("button", { name: "drain" }, "Drain")),
    formError(error, ["host", "from", "until", "comment"]),
    // Until they give a name, it is that of the user who runs rweb.
    viewer?.admin && !viewer.signed_in &&
      h("p.muted.wide", `This books in the name of ${viewer.user}. To give your own, press that name at the top.`),
    h("datalist", { id: "hosts" }, data?.lanes.rows.map((lane) => h("option", lane.hostname))));
}

function fillIn(hostname, start) {
  const { elements } = document.querySelector("form.booking");
  const [from, until] = WORKING_DAY.map((at) => `${dateOf(start)}T${at}`);
  elements.host.value = hostname;
  elements.from.value = from > inputValue(now()) ? from : "";
  elements.until.value = until > inputValue(now() + HOUR) ? until : inputValue(now() + 4 * HOUR);
  elements.from.focus();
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
    tabindex: -1, disabled: !mayBook(viewer) || days[index + 1] < now(), onclick: () => fillIn(lane.hostname, start),
    "aria-label": `Choose ${lane.hostname} on ${day(start)}`,
  });
  const block = (row) => h("span.booking", {
    key: row.id, title: describe(row),
    class: row.kind === "drain" ? "drained" : row.user === viewer.user ? "mine" : "reserved",
    style: `left: ${place(row.from)}%; width: ${place(row.until ?? Infinity) - place(row.from)}%`,
  }, row.kind === "drain" ? "drain" : row.user, row.comment && ` · ${row.comment}`);
  const about = (lane) => (lane.gpus ? `${lane.gpus} × ${shortModel(lane.gpu_model) || "GPU"}` : lane.cpus && counted(lane.cpus, "CPU"));
  const present = days[0] <= now() && now() < days[DAYS] && h("i.now", { style: `left: ${place(now()).toFixed(1)}%` });
  return h("div.scroll", h("div.calendar",
    h("div.lane", h("div.who"), h("div.days", days.slice(0, DAYS).map((start) =>
      h("span.date", { class: start === midnight() && "today" }, day(start))))),
    lanes.map((lane) => h("div.lane", { key: lane.hostname },
      h("div.who", hostLink(lane.hostname), h("small", about(lane))),
      h("div.days", days.slice(0, DAYS).map((start, index) => cell(lane, start, index)), lane.bookings.map(block), present)))));
}

export default {
  title: "Reservations",
  live: "/live/reservations",
  every: 2000,
  query: ({ params }) => ({ q: params.q, user: params.user, from: midnights(params)[0], until: midnights(params)[DAYS] }),
  head: (current) => [
    h("h1", "Reservations"), search("Search host, GPU or user"), whose(), form(current),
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
