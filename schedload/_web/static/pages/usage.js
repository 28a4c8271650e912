// Use over time: how busy the farm was, and who used it.

import { chart, charts } from "../chart.js";
import { h } from "../dom.js";
import { DAY, GB, HOUR, NONE, counted, duration, midnight, number, percent, size, time } from "../format.js";
import { choice, dateInput } from "../forms.js";
import { url } from "../server.js";
import { withParams } from "../state.js";
import { bar, empty, meter, pager, section, table, tile } from "../widgets.js";

const PERIODS = [["7d", "Last week", 7 * DAY], ["3h", "Last 3 hours", 3 * HOUR], ["1d", "Last day", DAY],
  ["30d", "Last 30 days", 30 * DAY], ["90d", "Last 90 days", 90 * DAY], ["365d", "Last year", 365 * DAY]];
const KINDS = ["user", "account", "app", "host", "licence"];
const hours = (seconds) => (seconds === null ? NONE : number(seconds / HOUR));
const meanWait = (row) => (row.grants ? duration(row.wait_total / row.grants) : NONE);

// The dates are days in the viewer's zone, and include the last. With no first, the period ends there.
function query({ params: { since = "7d", first, last, by, name, sort, page } }) {
  const until = last && midnight(last, 1);
  const seconds = PERIODS.find(([one]) => one === since)?.[2];
  return { since: first ? midnight(first) : until && seconds ? until - seconds : since, until, by, name, sort, all: "names", page };
}

function totals(row) {
  function resource(label, name) {
    const [held, used, total, measured] = ["held", "used", "total", "measured"].map((figure) => row[`${name}_${figure}`]);
    const share = measured ? `${percent(used, measured)} ${measured < 0.999 * total ? "of those that are measured were " : ""}used` : `${hours(used)} measured in use`;
    const note = total ? [`${percent(held, total)} of ${hours(total)} available`, used !== null && share]
      : [used !== null && `${hours(used)} used`];
    return (held > 0 || total > 0) &&
      tile(label, hours(held), note.filter(Boolean).join("; "), { below: total > 0 && bar(total, [held, "used"]) });
  }
  return h("div.tiles",
    resource("CPU hours held", "cpu"), resource("GPU hours held", "gpu"), resource("Licence hours held", "licence"),
    row.cpu_held > 0 && tile("CPU hours held but not used", hours(row.cpu_unused),
      row.cpu_unused === null ? "not measured" : `${percent(row.cpu_unused, row.cpu_held)} of those held`),
    tile("Mean wait", meanWait(row), `${counted(row.grants, "grant")}; longest ${duration(row.wait_max)}`));
}

// `keys` are those that any row has, on any page.
function columns(rows, keys, by) {
  const lead = by === "licence" ? "licence_held" : "cpu_held";
  const most = Math.max(...rows.map((row) => row[lead]));
  const column = (title, sort, cell, kind = "number") => keys.includes(sort) && { title, sort, largestFirst: true, kind, cell };
  const figure = (title, key, unit = 1) => (key === lead
    ? column(title, key, (row) => meter(row[key], most, hours(row[key])), "gauge")
    : column(title, key, (row) => hours(row[key] === null ? null : row[key] / unit)));
  const ofApps = (title, key, show) => column(title, key, (row) => show(row[key]));
  return [
    { title: by[0].toUpperCase() + by.slice(1), sort: "name", kind: "name wrap main", cell: (row) => h("a", { href: withParams({ name: row.name }) }, row.name) },
    figure("CPU hours", "cpu_held"), figure("CPU unused", "cpu_unused"), figure("GB hours", "mem_held", GB),
    figure("GB unused", "mem_unused", GB), figure("GPU hours", "gpu_held"), figure("GPU unused", "gpu_unused"),
    figure("Licence hours", "licence_held"), figure("Licence unused", "licence_unused"),
    ofApps("Typical memory", "typical_mem", size), ofApps("Largest memory", "largest_mem", size),
    ofApps("Typical run", "typical_elapsed", duration), ofApps("Longest run", "largest_elapsed", duration),
    column("Grants", "grants", (row) => number(row.grants)),
    { title: "Mean wait", sort: "wait_mean", largestFirst: true, kind: "number", cell: meanWait },
  ].filter(Boolean);
}

export default {
  title: "Use",
  live: "/live/usage",
  every: 10_000,
  query,
  head: ({ params }) => [
    h("h1.wrap", params.name ? `Use by ${params.name}` : "Use"),
    params.name && h("a.button", { href: withParams({ name: null }) }, "Whole farm"),
    choice("Period", "since", params.first ? [["", "Chosen days"], ...PERIODS] : PERIODS, { first: null, last: null }),
    dateInput("From", "first"), dateInput("To", "last"),
  ],
  body({ data, params: { by = "user", name } }) {
    const { from, until, step, total, series, licences, table: list, keys, order } = data;
    if (!total.length && !list.count) return empty("There are no samples of this period yet. The chooser takes them as the farm runs.");
    const csv = (more) => h("a", { download: "", href: url("/live/csv/usage", { since: Math.floor(from), until: Math.ceil(until), ...more }) }, "CSV");
    const shown = columns(list.rows, keys, by);
    // A phone shows no headings to press.
    const sorts = shown.map(({ title, sort, largestFirst }) => [largestFirst ? `-${sort}` : sort, `Sort by ${title}`]);
    if (!sorts.some(([value]) => value === order)) sorts.push([order, "Sorted by a heading"]);
    sorts.sort(([a], [b]) => (b === order) - (a === order));
    const licenceChart = (one) => chart(licences.filter((row) => row.name === one), "licence", from, until, `Licence ${one}`);
    return [
      total.map(totals),
      section("Over time", [`${time(from)} to ${time(until)} · `, csv({ by: name ? by : "farm", name, step })],
        !series.length && empty("Nothing was held in this period."),
        h("div.charts", charts(series, from, until, ["cpu", "mem", "gpu", ...(name ? ["licence"] : [])]),
          [...new Set(licences.map((row) => row.name))].sort().map(licenceChart))),
      section("Who used it", h("span.row", choice("Group by", "by", KINDS.map((kind) => [kind, `By ${kind}`]), { name: null, sort: null }),
        choice("Sort by", "sort", sorts), csv({ by })),
        list.count
          ? [table(shown, list.rows, (row) => row.name, { order }), pager(list)]
          : empty("Nothing was held in this period.")),
    ];
  },
};
