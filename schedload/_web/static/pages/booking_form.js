// The form that books a host, drains it, or changes a booking.

import { ask, change, forgetNotice } from "../actions.js";
import { h } from "../dom.js";
import { HOUR, counted, inputValue, now, number, time, zone } from "../format.js";
import { field, formError, formValues, showFault } from "../forms.js";
import { request, url } from "../server.js";
import { redraw, state } from "../state.js";

const MOST_NAMED = 5;
const theForm = () => document.querySelector("form.booking");
export const mayBook = (viewer) => Boolean(viewer?.user);
const isDrain = ({ own, params, viewer }) => viewer?.admin && (own.kind ?? params.kind) === "drain";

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

// The chooser takes a leading dash for an order to leave the user's name out, and drops it.
const asSent = (comment) => (comment?.startsWith("-") ? `-${comment}` : comment);

// The hosts on which this would replace the viewer's present reservation.
async function replacedBy({ host, from }) {
  if (from > now()) return [];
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

// Each of these two throws its error, and says whether the form is finished with.
async function book(form, mayReplace) {
  const { host, comment } = formValues(form);
  if (!host) throw { field: "host", message: "name a host" };
  const body = { host, comment: asSent(comment), from: moment(form.elements.from), until: moment(form.elements.until) };
  const drains = isDrain(state);
  const replaced = drains || mayReplace ? [] : await replacedBy(body);
  if (replaced.length) {
    askToReplace(replaced, body, () => send(form, true));
    return false;
  }
  const error = await change("POST", drains ? "drains" : "reservations", body, `${drains ? "Drained" : "Booked"} ${host}.`);
  if (error) throw error.status === 404 ? { ...error, field: "host" } : error;
  return true;
}

// Only what was edited is sent, since the inputs have no seconds.
async function save(form, row) {
  const { from, until } = form.elements;
  const comment = form.elements.comment.value.trim();
  const body = { comment: comment === row.comment ? undefined : asSent(comment) };
  if (from.value !== inputValue(row.from)) body.from = moment(from) ?? "now";
  if (until.value !== (row.until ? inputValue(row.until) : "") || until.validity.badInput) {
    body.until = moment(until);
    body.duration = body.until ? undefined : "unlimited";
  }
  if (Object.values(body).every((value) => value === undefined)) return true;
  const error = await change("PATCH", `reservations/${encodeURIComponent(row.id)}`, body, `Changed the ${row.kind} of ${row.hostname}.`);
  if (error) throw error;
  return true;
}

export function clear() {
  theForm().reset();
  Object.assign(state.own, { edited: null, error: null });
  redraw();
}

async function send(form, mayReplace) {
  const { own } = state;
  if (own.isBusy) return;
  Object.assign(own, { isBusy: true, error: null });
  forgetNotice();
  try {
    if (await (own.edited ? save(form, own.edited) : book(form, mayReplace)) && own === state.own) clear();
  } catch (error) {
    own.error = error;
  }
  own.isBusy = false;
  redraw();
  showFault(form);
}

// `values` are by the names of the inputs. With `edited`, they are that booking's.
export function fillIn(values, edited = null) {
  if (state.own.edited) theForm().reset();
  Object.assign(state.own, { edited, error: null });
  redraw();
  const { elements } = theForm();
  for (const [name, value] of Object.entries(values)) elements[name].value = value;
  (elements.from.readOnly ? elements.until : elements.from).focus();
}

export const edit = (row) => fillIn({
  host: row.hostname, from: inputValue(row.from), until: row.until ? inputValue(row.until) : "", comment: row.comment,
}, row);

export function bookingForm(current) {
  const { params, viewer, data, own: { error, edited, isBusy } } = current;
  function onsubmit(event) {
    event.preventDefault();
    send(event.target);
  }
  function choose({ target }) {
    state.own.kind = target.value;
    redraw();
  }
  // The second click of a double one would send the form that the first has emptied.
  const onclick = (event) => { if (event.detail > 1) event.preventDefault(); };
  return h("form.card.grid.booking", { key: "booking", onsubmit, novalidate: true, hidden: !mayBook(viewer), "aria-busy": isBusy && "true" },
    edited && h("h2.wide", `Change ${edited.user}'s ${edited.kind} of ${edited.hostname}`),
    field("Host", "host", error, { value: params.host, list: "hosts", placeholder: "a name, or node[01-04]", readonly: Boolean(edited) }),
    field("From (empty is now)", "from", error, { type: "datetime-local", readonly: Boolean(edited && edited.from <= now()) }),
    field("Until (empty is no end)", "until", error, { type: "datetime-local" }),
    field("Comment", "comment", error),
    h("div.row.buttons",
      viewer?.admin && !edited && h("select", { "aria-label": "Kind", value: isDrain(current) ? "drain" : "reservation", onchange: choose },
        h("option", { value: "reservation" }, "Reservation"), h("option", { value: "drain" }, "Drain")),
      h("button.primary", { onclick }, edited ? "Save" : isDrain(current) ? "Drain" : "Book"),
      edited && h("button", { key: "close", type: "button", onclick: clear }, "Leave it")),
    formError(error, ["host", "from", "until", "comment"]),
    // Until they give a name, it is that of the user who runs rweb.
    viewer?.admin && !viewer.signed_in && !edited &&
      h("p.muted.wide", { key: "name" }, `This books in the name of ${viewer.user}. To give your own, press that name at the top.`),
    h("datalist", { id: "hosts" }, data?.lanes.rows.map((lane) => h("option", lane.hostname))));
}
