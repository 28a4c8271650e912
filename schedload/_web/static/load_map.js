// A cell for each host, shaded by its load. The farm's table has the same links, so this is left
// out of the tab order.

import { h } from "./dom.js";
import { hostUrl } from "./widgets.js";

export const STATES = ["up", "limited", "reserved", "drained", "slow", "down"];
const LEVELS = ["idle", "light", "half", "busy", "full", "over"];
// Up to this many hosts, there is room for their names.
const MOST_NAMED = 150;
// In pixels, roughly.
const [WIDEST_MAP, TALLEST_MAP, WIDEST_CELL] = [1400, 340, 22];
const [SQUARE, DIAMOND] = ["h9v9h-9z", "m4.5-1 5.5 5.5-5.5 5.5-5.5-5.5z"];

export const stateWords = (state) => (state === "limited" ? "at its limit" : state);
export const isMeasured = (host) => host.load !== null && host.state !== "slow";
const describe = (host) => `${host.name}: ${stateWords(host.state)}${isMeasured(host) ? `, load ${host.load} of ${host.cpus}` : ""}`;

function kind(host) {
  if (host.state !== "up") return host.state;
  const share = host.load / host.cpus;
  return LEVELS[[0.1, 0.35, 0.6, 0.85, 1.05, Infinity].findIndex((limit) => share <= limit)];
}

const named = (hosts) => h("div.map.named", { "aria-hidden": "true" }, hosts.map((host) =>
  h("a", { key: host.name, href: hostUrl(host.name), tabindex: -1, class: kind(host), title: describe(host) },
    host.name.split(".")[0])));

// One path for each kind, and one link that follows the pointer: thousands of elements draw slowly.
function dense(hosts) {
  const width = Math.min(innerWidth, WIDEST_MAP);
  const columns = Math.ceil(Math.max(width / WIDEST_CELL, Math.sqrt((hosts.length * width) / TALLEST_MAP)));
  const paths = {};
  hosts.forEach((host, index) => {
    const cell = `M${10 * (index % columns)} ${10 * Math.floor(index / columns)}${host.state === "up" ? SQUARE : DIAMOND}`;
    paths[kind(host)] = (paths[kind(host)] ?? "") + cell;
  });
  function point({ currentTarget: link, clientX, clientY }) {
    const box = link.getBoundingClientRect();
    const [column, row] = [clientX - box.left, clientY - box.top].map((pixels) => Math.floor((pixels * columns) / box.width));
    const host = hosts[row * columns + column];
    link.title = host ? describe(host) : "";
    if (host) link.href = hostUrl(host.name);
    else link.removeAttribute("href");
  }
  return h("a.map.dense", { "aria-hidden": "true", tabindex: -1, onpointermove: point, onpointerdown: point },
    h("svg", { viewBox: `0 0 ${10 * columns} ${10 * Math.ceil(hosts.length / columns)}` },
      Object.entries(paths).map(([name, d]) => h("path", { key: name, class: name, d }))));
}

export function loadMap(hosts) {
  const scale = hosts.length <= MOST_NAMED ? named : dense;
  return [
    scale(hosts),
    h("p.legend", { "aria-hidden": "true" },
      h("span", "idle", LEVELS.slice(0, -1).map((level) => h("i", { class: level })), "full"),
      h("span", h("i.over"), "overloaded"),
      STATES.slice(1).map((state) => h("span", h("i", { class: [state, scale === dense && "diamond"].filter(Boolean).join(" ") }), stateWords(state)))),
  ];
}
