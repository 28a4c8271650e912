// One host: its load, charts, jobs and fields.

import { charts } from "../chart.js";
import { h } from "../dom.js";
import { DAY, HOUR, NONE, duration, now, number, size, time } from "../format.js";
import { choice } from "../forms.js";
import { isMeasured, stateWords } from "../load_map.js";
import { url } from "../server.js";
import { badge, bar, empty, section, table, tile } from "../widgets.js";
import { devices } from "./gpus.js";
import { endedTable, holdsTable, runningTable } from "./jobs.js";
import { bookingTable } from "./reservations.js";

const PERIODS = [["1d", "Last day", DAY], ["3h", "Last 3 hours", 3 * HOUR], ["7d", "Last week", 7 * DAY],
  ["30d", "Last 30 days", 30 * DAY]];
const period = (params) => PERIODS.find(([name]) => name === params.since) ?? PERIODS[0];

const PROCESSES = [
  { title: "Command", kind: "wrap main", cell: (one) => h("code.command", one.comment || one.command) },
  { title: "User", cell: (one) => one.user },
  { title: "PID", kind: "number", cell: (one) => one.pid },
  { title: "CPU", kind: "number", cell: (one) => `${Math.round(one.pctcpu)}%` },
  { title: "Memory", kind: "number", cell: (one) => size(one.mem) },
  { title: "CPU time", kind: "number", cell: (one) => duration(one.cpu_time) },
];

const UNITS = { bytes: size, time };

const fieldValue = (value, unit) => [String(value), unit && h("span.muted", ` (${UNITS[unit](value)})`)];

function totals(host, fields) {
  if (!isMeasured(host)) {
    const words = fields.down_since ? `has been down since ${time(fields.down_since)}` : `is ${host.state}`;
    return h("p.banner", `This host ${words}. Its fields are the last that it reported.`);
  }
  return h("div.tiles",
    tile("Load", number(host.load), `of ${host.cpus} CPUs; ${host.free_cpus} free`, { below: bar(host.cpus, [host.load, "used"]) }),
    host.mem_total > 0 && tile("Memory free", size(host.mem_room), `for a job, of ${size(host.mem_total)}; ${size(host.mem_free ?? host.mem_total)} is not in use`,
      { below: bar(host.mem_total, [host.mem_total - host.mem_room, "used"]) }),
    tile("Rating", fields.rating_text, "a pick takes the lowest"),
    tile("Classes", host.classes || NONE, host.pool && `pool ${host.pool}`));
}

export default {
  title: "Host",
  live: "/live/host",
  every: 2000,
  query: ({ name, params }) => ({ name, since: period(params)[0], all: params.all, page: params.page, before: params.before }),
  head: ({ name, data, viewer }) => [
    h("h1.wrap", data?.summary.name ?? name, " ", data && badge(stateWords(data.summary.state), data.summary.state)),
    data?.summary.note && h("span.muted.wrap", data.summary.note),
    (data?.fields.reservable || (data && viewer.admin)) &&
      h("a.button", { href: url("/reservations", { q: data.summary.name, host: data.summary.name, kind: !data.fields.reservable && "drain" }) },
        data.fields.reservable ? "Book" : "Drain"),
  ],
  body({ data, params }) {
    const { summary, fields, gpus, running, holds, ended, reservations, processes, series } = data;
    const drawn = charts(series, now() - period(params)[2], now());
    return [
      totals(summary, fields),
      gpus.length > 0 && section("GPUs", null, devices(gpus)),
      section("Use", choice("Period", "since", PERIODS),
        drawn.length ? h("div.charts", drawn) : empty("There are no samples of this period yet.")),
      (running.count > 0 || !holds.count) &&
        section("Running", number(running.count), runningTable(running, "No job is running here, and nothing is held.")),
      holds.count > 0 && section("Holds with no job", number(holds.count), holdsTable(holds)),
      reservations.length > 0 && section("Reservations", null, bookingTable(reservations)),
      processes.length > 0 && section("Busy processes", null,
        table(PROCESSES, processes.toSorted((a, b) => b.pctcpu - a.pctcpu), (one) => one.pid)),
      section("Finished", "the latest", endedTable(ended, "No job has finished here.")),
      section("Fields", null, h("dl.fields", Object.keys(fields).sort().map((name) =>
        h("div", { key: name }, h("dt", name), h("dd", fieldValue(fields[name], data.units[name])))))),
    ];
  },
};
