// GPUs and licences: what is free, and who has the rest.

import { h } from "../dom.js";
import { counted, duration, number, shortModel, size, sum } from "../format.js";
import { choice, search, toggle, whose } from "../forms.js";
import { url } from "../server.js";
import { withParams } from "../state.js";
import { badge, bar, empty, hostLink, isFiltered, section, someOf, table, tile } from "../widgets.js";

const SIZES = [["", "Any size"], ...[12, 16, 24, 32, 40, 48, 80, 96].map((least) => [`${least}G`, `${least}G or more`])];
const userLink = (user, words = user) => h("a", { href: url("/jobs", { user }) }, words);

function device(gpu) {
  const { state } = gpu;
  const holders = [...new Set(gpu.holds.map((hold) => hold.user))];
  const outsiders = new Set(gpu.processes.filter((one) => one.outside).map((one) => one.user ?? "someone"));
  const figures = [gpu.util !== null && `${Math.round(gpu.util)}% busy`, gpu.mem_total && `${size(gpu.mem_free)} free`];
  return h("li.gpu", { key: gpu.index, class: state },
    h("div.heading", h("span", `${gpu.index} · ${shortModel(gpu.model)}`), badge(state)),
    bar(100, [gpu.util ?? 0, "used"]),
    h("small", figures.filter(Boolean).join(" · ")),
    h("span.wrap", holders.map((user) => [userLink(user), " "]),
      [...outsiders].map((user) => `${user}, outside schedload `),
      gpu.idle !== null && badge(`idle ${duration(gpu.idle)}`, "slow"), gpu.reason && h("small", gpu.reason)));
}

export const devices = (gpus) => h("ul.gpus", gpus.map(device));

function modelTile({ model, total, free, shared, idle }, params) {
  const notes = [`of ${number(total)}`, shared && `${number(shared)} shared`, idle && `${number(idle)} held but idle`];
  const isCurrent = params.model === model;
  return tile(shortModel(model), `${number(free)} free`, notes.filter(Boolean).join(", "), {
    href: withParams({ model: !isCurrent && model, page: null }), isCurrent, below: bar(total, [total - free, "used"]),
  });
}

const LICENCES = [
  { title: "Licence", kind: "name main", cell: (row) => [row.name, row.per_host && h("small", "summed over hosts")] },
  { title: "Seats", kind: "gauge", cell: (row) => h("span.meter",
    bar(row.total, [row.used - row.outside, "used"], [row.outside, "outside"]),
    h("span", `${row.problem ? 0 : number(Math.max(0, row.total - row.used))} of ${number(row.total)} free`)) },
  { title: "Waiting", kind: "number", cell: (row) => row.waiting },
  { title: "Who has the rest", kind: "wrap", cell: (row) => [
    Object.entries(row.held).map(([user, count]) => h("span.chip", userLink(user), ` ${count}`)),
    row.outside > 0 && h("span.chip", `outside schedload ${row.outside}`),
    row.problem && h("p.error", `It grants nothing new, as ${row.problem}`),
  ] },
];

export default {
  title: "GPUs & licences",
  live: "/live/gpus",
  every: 2000,
  head: ({ data }) => [
    h("h1", "GPUs & licences"), search("Search GPUs and licences"),
    choice("Model", "model", [["", "Any model"], ...(data?.models ?? []).map(({ model }) => [model, shortModel(model)])]),
    choice("Size", "mem", SIZES), toggle("Only free", "free"), whose(),
  ],
  body({ data: { models, users, hosts, counters, has_counters: hasCounters, are_away: areAway }, params }) {
    const hostRow = (gpus) => h("div.gpu-host", { key: gpus[0].hostname }, h("h3", hostLink(gpus[0].hostname)), devices(gpus));
    const free = `${number(sum(models, (one) => one.free))} free of ${number(sum(models, (one) => one.total))}`;
    const none = areAway ? "The hosts that have GPUs are not reporting now." : "No host reports a GPU.";
    const isNarrowed = isFiltered("q", "model", "mem", "free", "user");
    const parts = [
      models.length > 0 && h("div.tiles", { key: "models" }, models.map((model) => modelTile(model, params))),
      section("Licences", null, counters.length ? table(LICENCES, counters, (row) => row.name)
        : empty(hasCounters ? "No licence matches." : "This farm has no licences. They are the counters in chooser.yaml.")),
      section("GPUs", models.length > 0 && free,
        users.length > 0 && !isNarrowed && h("p", users.map(([user, count]) =>
          h("span.chip", h("a", { href: withParams({ user, page: null }) }, user), ` ${counted(count, "GPU")}`))),
        someOf("gpus", hosts, (rows) => rows.map(hostRow)),
        !hosts.count && empty(models.length ? "No GPU matches." : none)),
    ];
    // What a filter finds comes straight after it.
    return !isNarrowed ? parts : hosts.count || !counters.length ? parts.toReversed() : [parts[1], parts[2], parts[0]];
  },
};
