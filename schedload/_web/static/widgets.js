// The parts that several pages are made of.

import { h } from "./dom.js";
import { number } from "./format.js";
import { state, withParams } from "./state.js";

const HOSTS_SHOWN = 3;
const FOLDED_ROWS = 15;

export const hostUrl = (name) => `/hosts/${encodeURIComponent(name)}`;
export const hostLink = (name) => h("a", { href: hostUrl(name) }, name);
export const jobLink = (id, words = id) => h("a", { href: `/jobs/${encodeURIComponent(id)}` }, words);
export const badge = (words, kind = words) => h("span.badge", { class: kind }, words);
export const empty = (...words) => h("p.empty", ...words);

export function hostLinks(names) {
  const distinct = [...new Set(names)];
  const links = distinct.slice(0, HOSTS_SHOWN).map((name) => [hostLink(name), " "]);
  return [links, distinct.length > HOSTS_SHOWN && `+${distinct.length - HOSTS_SHOWN}`];
}

export function section(title, aside, ...content) {
  return h("section.card", { key: title },
    h("div.heading", h("h2", title), aside && h("span.muted", aside)), content);
}

// `parts` are pairs of an amount and a class.
export function bar(whole, ...parts) {
  const width = (amount) => `width: ${Math.min(100, (100 * amount) / whole || 0).toFixed(1)}%`;
  return h("span.bar", { "aria-hidden": "true" },
    parts.map(([amount, kind]) => h("span", { class: kind, style: width(amount) })));
}

export function meter(amount, whole, words) {
  return h("span.meter", bar(whole, [amount, amount > 1.05 * whole ? "over" : "used"]), h("span", words));
}

export function tile(label, value, note, { href, below, isCurrent } = {}) {
  return h(href ? "a.tile" : "div.tile", { key: label, href, "aria-current": isCurrent && "true" },
    h("span.label", label), h("strong", value), below, h("span.muted", note));
}

function headingCell({ title, kind, sort, largestFirst }, order) {
  const way = sort && { [sort]: "ascending", [`-${sort}`]: "descending" }[order];
  const [first, second] = largestFirst ? [`-${sort}`, sort] : [sort, `-${sort}`];
  const href = withParams({ sort: order === first ? second : first, page: null });
  return h("th", { scope: "col", class: kind, "aria-sort": way }, sort ? h("a", { href }, title) : title);
}

// A column has a `title` and a `cell` function; and perhaps a `kind`, which is its class, and a
// `sort` key, with `largestFirst`. On a phone, each row of a table that `stacks` becomes a block.
export function table(columns, rows, keyOf, { stacks = true, order } = {}) {
  const line = (row) => h("tr", { key: keyOf(row) },
    columns.map(({ title, kind, cell }) => h("td", { class: kind, "data-title": title }, [cell(row)])));
  return h("div.scroll",
    h("table", { class: stacks && "stacks" },
      h("thead", h("tr", columns.map((column) => headingCell(column, order)))),
      h("tbody", rows.map(line))));
}

// Links to the other pages of the list `name`. Following one goes to the top of its section.
export function pager({ page, pages, older }, name) {
  const link = (words, changes) => h("a", { key: words, href: withParams({ all: name, ...changes }) }, words);
  const isOlder = older !== undefined && state.params.before;
  if (!(pages > 1 || older || isOlder)) return null;
  return h("p.row.pager",
    isOlder && link("Newest", { before: null }), older && link("Older", { before: older }),
    pages > 1 && [page > 1 && link("Previous", { page: page - 1 }), `Page ${number(page)} of ${number(pages)}`,
      page < pages && link("Next", { page: page + 1 })]);
}

// For one page of a list. `draw` is given its first few rows, until the address names it in `all`.
export function someOf(name, list, draw) {
  const isOpen = state.params.all === name;
  const isLong = list.rows.length > FOLDED_ROWS || list.older;
  const link = (words, all) => h("p", h("a", { href: withParams({ all, page: null, before: null }) }, words));
  if (!isOpen) return [draw(list.rows.slice(0, FOLDED_ROWS)), isLong && link("Show more", name)];
  return [draw(list.rows), pager(list, name), isLong && link("Show fewer", null)];
}

export const isFiltered = (...names) => names.some((name) => state.params[name]);
