// Waiting, running and finished jobs.

import { confirmButton, mayChange } from "../actions.js";
import { h } from "../dom.js";
import { NONE, duration, number, size, time } from "../format.js";
import { choice, search, toggle, whose } from "../forms.js";
import { url } from "../server.js";
import { badge, empty, hostLinks, isFiltered, section, someOf, table } from "../widgets.js";

const PERIODS = [["1d", "Finished in the last day"], ["1h", "Finished in the last hour"],
  ["7d", "Finished in the last week"], ["30d", "Finished in the last 30 days"]];

function asked(job) {
  const gpus = job.gpus.flat().length;
  const counters = Object.entries(job.use).map(([name, count]) => `${count} ${name}`);
  return [`${number(job.cpus)} CPU`, job.mem && size(job.mem), gpus && `${gpus} GPU`, ...counters]
    .filter(Boolean).join(", ");
}

function used(cpus, mem) {
  return [cpus !== null && `${number(cpus)} CPU`, mem && size(mem)].filter(Boolean).join(", ") || NONE;
}

function cancelButtons(job) {
  const button = (id, label, what) => confirmButton({
    label, what, detail: `${job.user}: ${job.command}`, method: "POST",
    path: `jobs/${encodeURIComponent(id)}/cancel`, done: `Cancelled ${id}.`,
  });
  return mayChange(job.user) &&
    [button(job.id, "Cancel", `job ${job.id}`), job.batch && button(job.batch, "Cancel batch", job.batch)];
}

function result(job) {
  if (job.reason === "exited") return job.status ? badge(`exit ${job.status}`, "failed") : badge("ok", "up");
  const words = job.cancelled_by ? `cancelled by ${job.cancelled_by}` : job.reason;
  return [badge(words, job.cancelled_by ? "drained" : "failed"), job.message && h("small", job.message)];
}

const JOB = { title: "Job", kind: "wrap main", cell: (job) => [h("code.command", { title: job.command }, job.command), h("small", [job.id, job.comment].filter(Boolean).join(" · "))] };
const USER = { title: "User", cell: (job) => h("a", { href: url("/jobs", { user: job.user }) }, job.user) };
const HOSTS = { title: "Host", cell: (job) => hostLinks(job.hostnames) };
const ASKED = { title: "Asked for", cell: asked };
const CANCEL = { title: "", kind: "actions", cell: cancelButtons };
const timed = (title, key) => ({ title, kind: "number", cell: (job) => duration(job[key]) });

const PLACE = { title: "In line", kind: "number", cell: (waiter) => waiter.place ?? NONE };
const REASON = { title: "Why", kind: "wrap reason", cell: (waiter) => waiter.reason ?? NONE };

const WAITING = [PLACE, JOB, USER, REASON, ASKED, timed("Waited", "waited"), CANCEL];
const RUNNING = [
  JOB, USER, HOSTS, ASKED, { title: "Using", cell: (job) => used(job.used_cpus, job.used_mem) },
  timed("Running", "elapsed"), CANCEL,
];
const ENDED = [
  JOB, USER, { title: "Result", cell: result }, HOSTS, ASKED,
  { title: "Used", cell: (job) => used(job.elapsed && job.cpu_time !== null ? job.cpu_time / job.elapsed : null, job.peak_mem) },
  timed("Waited", "waited"), timed("Ran", "elapsed"), { title: "Ended", cell: (job) => time(job.ended) },
];
const HOLD = { title: "Hold", kind: "wrap main", cell: (hold) => [hold.comment || hold.command, h("small", hold.key)] };
const HOLDS = [HOLD, USER, HOSTS, { title: "Load", kind: "number", cell: (hold) => number(hold.load) }, timed("Age", "age")];
const WAITING_HOLDS = [PLACE, HOLD, USER, REASON, timed("Waited", "waited")];

const jobTable = (name, columns) => (list, none) =>
  list.count ? someOf(name, list, (rows) => table(columns, rows, (job) => job.id)) : empty(none);
const holdTable = (name, columns, list) =>
  someOf(name, list, (rows) => table(columns, rows, (hold) => `${hold.user} ${hold.key}`));
const waitingTable = jobTable("waiting", WAITING);
export const runningTable = jobTable("running", RUNNING);
export const endedTable = jobTable("finished", ENDED);

export default {
  title: "Jobs",
  live: "/live/jobs",
  every: 2000,
  head: () => [
    h("h1", "Jobs"), search("Search jobs"), whose(), choice("Period", "since", PERIODS),
    toggle("Only failures", "failed"),
  ],
  body({ data: { waiting, waiting_holds: waitingHolds, running, holds, ended }, params }) {
    const none = (words) => (isFiltered("q", "user") ? "None matches." : words);
    const csv = url("/api/v1/history", { since: params.since ?? "1d", user: params.user, csv: 1 });
    const csvLink = h("a", { href: csv, download: "" }, isFiltered("q", "failed") ? "CSV of all" : "CSV");
    const isCut = ended.count > ended.rows.length;
    const count = (list) => number(list.count);
    return [
      !params.failed && [
        section("Waiting", number(waiting.count + waitingHolds.count),
          (waiting.count || !waitingHolds.count) && waitingTable(waiting, none("Nothing is waiting.")),
          waitingHolds.count > 0 && holdTable("waiting-holds", WAITING_HOLDS, waitingHolds)),
        section("Running", count(running), runningTable(running, none("Nothing is running."))),
        holds.count > 0 && section("Holds with no job", count(holds), holdTable("holds", HOLDS, holds)),
      ],
      section("Finished", [isCut ? `over ${ended.rows.length}` : count(ended), " · ", csvLink],
        endedTable(ended, none(`No job ${params.failed ? "failed" : "finished"} in this period.`))),
    ];
  },
};
