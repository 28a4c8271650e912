// Every host. The page keeps them all, takes only changes, and searches and sorts by itself.

import { h } from "../dom.js";
import { NONE, counted, number, percent, size, sum } from "../format.js";
import { choice, search } from "../forms.js";
import { STATES, isMeasured, loadMap, stateWords } from "../load_map.js";
import { badge, bar, empty, hostLink, meter, pager, section, table, tile } from "../widgets.js";

const ROWS_A_PAGE = 100;
const byName = new Intl.Collator("en", { numeric: true }).compare;

const hasMemory = (host) => isMeasured(host) && host.mem_total;

const ORDERS = {
  name: () => 0,
  state: (host) => -STATES.indexOf(host.state),
  load: (host) => (isMeasured(host) ? host.load / host.cpus : null),
  free: (host) => host.free_cpus,
  memory: (host) => (hasMemory(host) ? host.mem_room : null),
  gpus: (host) => host.gpus,
};

const COLUMNS = [
  { title: "Host", sort: "name", kind: "name", cell: (host) => hostLink(host.name) },
  { title: "State", sort: "state", cell: (host) => badge(stateWords(host.state), host.state) },
  { title: "Load", sort: "load", kind: "gauge", cell: (host) =>
    isMeasured(host) ? meter(host.load, host.cpus, `${number(host.load)} / ${host.cpus}`) : NONE },
  { title: "Free CPUs", sort: "free", kind: "number optional", cell: (host) => host.free_cpus },
  { title: "Memory", sort: "memory", kind: "gauge optional", cell: (host) => hasMemory(host)
    ? meter(host.mem_total - host.mem_room, host.mem_total, `${size(host.mem_room)} free`) : NONE },
  { title: "GPUs", sort: "gpus", kind: "number optional", cell: (host) => host.gpus || "" },
  { title: "Classes", kind: "optional", cell: (host) => host.classes },
  { title: "Note", kind: "wrap muted optional", cell: (host) => host.note },
];

function merge(before, { update, columns, rows, ...rest }) {
  const hosts = update ? before.hosts : new Map();
  const count = hosts.size;
  for (const row of JSON.parse(rows)) {
    const host = hosts.get(row[0].toLowerCase()) ?? {};
    columns.forEach((column, index) => (host[column] = row[index]));
    hosts.set(host.name.toLowerCase(), host);
  }
  const isSame = update && hosts.size === count;
  const inOrder = isSame ? before.inOrder : [...hosts.values()].sort((a, b) => byName(a.name, b.name));
  return { ...rest, hosts, inOrder };
}

function chosen(hosts, params) {
  const words = (params.q ?? "").toLowerCase().split(/\s+/).filter(Boolean);
  const text = (host) => [host.name, stateWords(host.state), host.classes, host.pool, host.note].join(" ").toLowerCase();
  return hosts.filter((host) =>
    (!params.state || host.state === params.state) &&
    (!params.class || host.classes.split(" ").includes(params.class)) &&
    words.every((word) => text(host).includes(word)));
}

// Hosts with no such figure come last either way.
function sorted(hosts, order) {
  const name = order.replace(/^-/, "");
  const [read, sign] = [Object.hasOwn(ORDERS, name) ? ORDERS[name] : ORDERS.name, order === name ? 1 : -1];
  if (order === "-name") return hosts.toReversed();
  return hosts.toSorted((a, b) => (read(a) === null) - (read(b) === null) || sign * (read(a) - read(b)));
}

// Each tile counts the hosts that are shown, and "free" is what a job could get on those.
function totals(hosts, { held, waiting, hosts: all }) {
  const count = (state) => hosts.filter((host) => host.state === state).length;
  const others = STATES.slice(1).filter(count).map((state) => `${number(count(state))} ${stateWords(state)}`);
  const counting = hosts.filter((host) => isMeasured(host) && !host.by_request);
  const total = (read) => sum(counting, read);
  const [cpus, load] = [total((host) => host.cpus), total((host) => host.load)];
  const [memory, room] = [total((host) => host.mem_total), total((host) => host.mem_room)];
  const [gpus, working] = [total((host) => host.gpus), total((host) => (host.gpus * host.gpu_util) / 100)];
  const isWholeFarm = hosts.length === all.size; // A waiter is on no host.
  return h("div.tiles",
    tile("Hosts open", `${number(count("up"))} of ${number(hosts.length)}`, others.join(", ") || "all are taking work",
      { below: bar(hosts.length, ...STATES.map((state) => [count(state), state])) }),
    tile("CPUs free", number(total((host) => host.free_cpus)), `of ${number(cpus)}; load ${percent(load, cpus)}`,
      { below: bar(cpus, [load, "used"]) }),
    memory > 0 && tile("Memory free", size(room), `of ${size(memory)}`, { below: bar(memory, [memory - room, "used"]) }),
    gpus > 0 && tile("GPUs", number(gpus), `${percent(working, gpus)} utilised; see which are free`,
      { href: "/gpus", below: bar(gpus, [working, "used"]) }),
    isWholeFarm && tile("Waiting", number(waiting), `and ${counted(held, "hold")} in force${waiting ? "; see why" : ""}`,
      { href: "/jobs", below: bar(held + waiting, [held, "used"], [waiting, "over"]) }));
}

function list(hosts, { sort = "name", page: typed }) {
  const pages = Math.ceil(hosts.length / ROWS_A_PAGE);
  const page = Math.max(1, Math.min(pages, Number.parseInt(typed) || 1));
  const rows = sorted(hosts, sort).slice((page - 1) * ROWS_A_PAGE, page * ROWS_A_PAGE);
  return [table(COLUMNS, rows, (host) => host.name, { stacks: false, order: sort }), pager({ page, pages })];
}

export default {
  title: "Farm",
  live: "/live/farm",
  every: 1000,
  filtersItself: true,
  query: ({ data }) => ({ cursor: data?.cursor }),
  merge,
  head({ data }) {
    const lists = new Set(data?.inOrder.map((host) => host.classes));
    const classes = [...new Set([...lists].join(" ").split(" "))].filter(Boolean).sort();
    return [
      h("h1", "Farm"),
      search("Search hosts"),
      choice("Class", "class", [["", "All classes"], ...classes.map((name) => [name, name])]),
      choice("State", "state", [["", "All states"], ...STATES.map((name) => [name, stateWords(name)])]),
    ];
  },
  body({ data, params }) {
    if (!data.hosts.size) {
      return empty("No host is reporting to this chooser yet. Start ", h("code", "slreportd"), " on each, and it will appear here.");
    }
    const hosts = chosen(data.inOrder, params);
    if (!hosts.length) return empty("No host matches. ", h("a", { href: "/" }, "Show them all"));
    return [
      totals(hosts, data),
      section("Load", null, loadMap(hosts)),
      section("Hosts", number(hosts.length), list(hosts, params)),
    ];
  },
};
