// The parts that several pages are made of.

import { h } from "./dom.js";
import { number } from "./format.js";
import { state, withParams } from "./state.js";

const HOSTS_SHOWN = 3;
const FOLDED_ROWS = 15;

export const hostUrl = (name) => `/hosts/${encodeURIComponent(name)}`;
export const hostLink = (name) => h("a", { href: hostUrl(name) }, name);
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

function headingCell({ title, kind, sort }, order) {
  const way = sort && { [sort]: "ascending", [`-${sort}`]: "descending" }[order];
  const href = withParams({ sort: order === sort ? `-${sort}` : sort, page: null });
  return h("th", { scope: "col", class: kind, "aria-sort": way }, sort ? h("a", { href }, title) : title);
}

// A column has a `title` and a `cell` function; and perhaps a `kind`, which is its class, and a
// `sort` key. On a phone, each row of a table that `stacks` becomes a block.
export function table(columns, rows, keyOf, { stacks = true, order } = {}) {
  const line = (row) => h("tr", { key: keyOf(row) },
    columns.map(({ title, kind, cell }) => h("td", { class: kind, "data-title": title }, [cell(row)])));
  return h("div.scroll",
    h("table", { class: stacks && "stacks" },
      h("thead", h("tr", columns.map((column) => headingCell(column, order)))),
      h("tbody", rows.map(line))));
}

// For a list that the server may have cut short: its `rows`, and the `count` of all. `draw` is
// given the first few, until the address names the list in `all`.
export function someOf(name, { rows, count }, draw, advice = "Search to find the others.") {
  const isFolded = state.params.all !== name && rows.length > FOLDED_ROWS;
  const link = (words, all) => h("p", h("a", { href: withParams({ all }) }, words));
  if (isFolded) return [draw(rows.slice(0, FOLDED_ROWS)), link("Show more", name)];
  return [
    draw(rows),
    rows.length > FOLDED_ROWS && link("Show fewer", null),
    count > rows.length && h("p.muted", `These are the first ${number(rows.length)}. ${advice}`),
  ];
}

export const isFiltered = (...names) => names.some((name) => state.params[name]);
