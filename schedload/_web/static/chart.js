// Charts of use over time. A step with no samples is a gap, never a zero.

import { h } from "./dom.js";
import { DAY, clock, day, number, size, time } from "./format.js";

const LINES = { total: "available", held: "held", used: "used" };
const TITLES = { cpu: "CPUs", mem: "Memory", gpu: "GPUs", licence: "Licences" };
const TICKS = 4;

function outline(points, x, y, isClosed) {
  let [path, end] = ["", null];
  for (const { from, until, value } of points) {
    if (from !== end) path += `${isClosed && path ? "V100" : ""}M${x(from)} ${isClosed ? 100 : y(value)}`;
    path += `V${y(value)}H${x(until)}`;
    end = until;
  }
  return path + (isClosed ? "V100" : "");
}

// The mean of each of `resource`'s figures in each row's step.
export function chart(rows, resource, from, until, title = TITLES[resource]) {
  const show = resource === "mem" ? size : number;
  const mean = (row, line) => row[`${resource}_${line}`] / (row.covered || row.until - row.from);
  const known = (row) => Object.keys(LINES).filter((line) => row[`${resource}_${line}`] !== null);
  const lines = Object.keys(LINES).filter((line) => rows.some((row) => known(row).includes(line)));
  const top = Math.max(0, ...rows.flatMap((row) => lines.map((line) => mean(row, line))));
  if (!top) return null;
  const x = (moment) => (Math.max(0, (1000 * (moment - from)) / (until - from))).toFixed(1);
  const y = (value) => (100 - (99 * value) / top).toFixed(1);
  const words = (row) => known(row).map((line) => `${show(mean(row, line))} ${LINES[line]}`).join(", ");
  const points = (line) => rows.filter((row) => known(row).includes(line))
    .map((row) => ({ ...row, value: mean(row, line) }));
  const tick = until - from > 2 * DAY ? day : clock;
  return h("figure.chart", { key: title },
    h("figcaption", h("strong", title),
      h("span.legend", lines.toReversed().map((line) => h("span", h("i", { class: line }), LINES[line])))),
    h("div.y", [1, 0.5, 0].map((share) => h("span", show(share * top)))),
    h("svg", { viewBox: "0 0 1000 100", preserveAspectRatio: "none", role: "img", "aria-label": `${title}, latest: ${words(rows.at(-1))}` },
      h("path.grid", { d: "M0 50.5H1000M0 100H1000" }),
      lines.map((line) => h("path", { class: line, d: outline(points(line), x, y, line === "held") })),
      rows.map((row) => h("rect", { x: x(row.from), width: Math.max(0, x(row.until) - x(row.from)), height: 100 },
        h("title", `${time(row.from)}: ${words(row)}`)))),
    h("div.x", Array.from({ length: TICKS }, (_, at) => h("span", tick(from + ((until - from) * at) / (TICKS - 1))))));
}

export const charts = (rows, from, until, resources = ["cpu", "mem", "gpu"]) =>
  resources.map((resource) => chart(rows, resource, from, until)).filter(Boolean);
