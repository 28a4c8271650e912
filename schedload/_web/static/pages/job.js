// One job, or a batch.

import { copyable } from "../actions.js";
import { h } from "../dom.js";
import { inWords, number } from "../format.js";
import { url } from "../server.js";
import { badge, hostLinks, jobLink, section, table } from "../widgets.js";
import { ENDED, cancelButtons, result } from "./jobs.js";

function fact([label, parts], { job, command }) {
  const text = inWords(parts);
  if (label === "command" || label === "file" || (label === "output" && command)) return h("code", text);
  if (label === "user") return h("a", { href: url("/jobs", { user: text }) }, text);
  if (label === "batch" && job?.batch === text && job.id !== text) return jobLink(text);
  const isOnOneHost = (label === "host" || label === "ran on") && new Set(job.hostnames).size === 1;
  return isOnOneHost ? [hostLinks(job.hostnames), text.slice(job.hostnames[0].length)] : text;
}

export default {
  title: "Job",
  live: "/live/job",
  every: 2000,
  query: ({ name }) => ({ name }),
  head: ({ name, data }) => [
    h("h1.wrap", `${data?.totals ? "Batch" : "Job"} ${name} `,
      data && (data.state === "ended" ? result(data.job) : badge(data.state, data.state === "running" ? "held" : "waiting"))),
    data?.user && data.state !== "ended" &&
      cancelButtons(data.totals ? { batch: name, user: data.user, batch_size: data.totals.jobs } : data.job),
  ],
  body({ data }) {
    const { facts, command, tries, failures, totals } = data;
    const list = (rows) => table(ENDED, rows, (job) => job.id);
    return [
      section("Details", null, h("dl.facts", facts.slice(1).map((one) =>
        h("div", { key: one[0] }, h("dt", one[0]), h("dd", fact(one, data)))))),
      command && section("Output", "this command prints it", copyable(command)),
      tries.length > 1 && section("Tries", number(tries.length), list(tries)),
      failures.length > 0 && section("Failures", number(totals.failed), list(failures),
        totals.failed > failures.length && h("p", h("a", { href: url("/jobs", { q: data.id, failed: 1, all: "finished" }) }, "See them all"))),
      totals && h("p", h("a", { href: url("/jobs", { q: data.id }) }, "Every job of this batch")),
    ];
  },
};
