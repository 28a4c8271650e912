// Waiting, running and finished jobs.

import { change, confirmButton, mayChange, notify } from "../actions.js";
import { h } from "../dom.js";
import { NONE, counted, duration, midnight, number, size, sum, time } from "../format.js";
import { choice, dateInput, search, toggle, whose } from "../forms.js";
import { url } from "../server.js";
import { badge, empty, hostLinks, isFiltered, jobLink, section, someOf, table } from "../widgets.js";

const PERIODS = [["", "Finished at any time"], ["1h", "Finished in the last hour"], ["1d", "Finished in the last day"],
  ["7d", "Finished in the last week"], ["30d", "Finished in the last 30 days"]];

const used = ({ cpus_used: cpus, mem_used: mem, gpu_use: gpus }) =>
  [cpus !== null && `${number(cpus)} CPU`, mem && size(mem), gpus].filter(Boolean).join(", ") || NONE;

const firstTry = ({ id, batch }) => id.split(".").slice(0, batch ? 2 : 1).join(".");

async function promote(job) {
  const done = `${job.id} is now ahead of the other jobs of ${job.user}.`;
  const error = await change("POST", `jobs/${encodeURIComponent(firstTry(job))}/promote`, undefined, done);
  if (error) notify(error.message, true);
}

// For a batch as a whole, `job` has no `id`.
export function cancelButtons(job) {
  if (!job) return null;
  if (!mayChange(job.user)) return h("small", `only ${job.user} or an administrator can cancel`);
  const button = (id, label, what, detail) => confirmButton({
    label, what, detail, method: "POST", path: `jobs/${encodeURIComponent(id)}/cancel`,
    done: ({ cancelled }) => (cancelled ? `Cancelled ${id}.` : `${id} had already ended, so nothing was cancelled.`),
  });
  const extent = job.batch_size ? `It has ${counted(job.batch_size, "job")}. ` : "";
  return [
    job.state === "waiting" && h("button.small", { onclick: () => promote(job), "aria-label": `Promote ${job.id}` }, "Promote"),
    job.id && job.id !== job.batch && button(job.id, "Cancel", `job ${job.id}`, `${job.user}: ${job.command}`),
    job.batch && button(job.batch, "Cancel batch", job.batch, `${extent}Those that are running will be ended, and the rest will not start.`),
  ];
}

export function result(job) {
  if (job.state) return badge(job.state, "held");
  if (job.cancelled_by) return badge(`cancelled by ${job.cancelled_by}`, "drained");
  if (job.reason !== "exited") return badge(job.reason, "failed");
  return job.status ? badge(job.signal ?? `exit ${job.status}`, "failed") : badge("ok", "up");
}

const JOB = { title: "Job", kind: "wrap main", cell: (job) => [
  jobLink(job.id, h("code.command", job.command || job.id)), h("small", [job.id, job.comment].filter(Boolean).join(" · ")),
  job.state && [job.batch_progress && `Its batch has ${job.batch_progress}`, job.remark].map((text) => text && h("small", text)),
  job.away && h("small.remark", `Its spool on ${job.away.host} has been away since `, time(job.away.since))] };
const USER = { title: "User", cell: (job) => h("a", { href: url("/jobs", { user: job.user }) }, job.user) };
const HOSTS = { title: "Host", cell: (job) => hostLinks(job.hostnames) };
const ASKED = { title: "Asked for", kind: "wrap", cell: (job) => job.asked };
const CANCEL = { title: "", kind: "actions", cell: cancelButtons };
const timed = (title, key) => ({ title, kind: "number", cell: (job) => duration(job[key]) });

const PLACE = { title: "In line", kind: "number", cell: (waiter) => waiter.place ?? NONE };
const REASON = { title: "Why", kind: "wrap reason", cell: (waiter) => waiter.reason ?? NONE };

const WAITING = [PLACE, JOB, USER, REASON, ASKED, timed("Waited", "waited"), CANCEL];
const RUNNING = [JOB, USER, HOSTS, ASKED, { title: "Using", cell: used }, timed("Running", "elapsed"), CANCEL];
export const ENDED = [
  JOB, USER, { title: "Result", cell: (job) => [result(job), job.remark && h("small.remark", job.remark)] }, HOSTS, ASKED,
  { title: "Used", cell: used }, timed("Waited", "waited"), timed("Ran", "elapsed"),
  { title: "Ended", cell: (job) => (job.ended ? time(job.ended) : NONE) },
];
const HOLD = { title: "Hold", kind: "wrap main", cell: (hold) => [hold.comment || hold.command, h("small", hold.key)] };
const HOLDS = [HOLD, USER, HOSTS, { title: "Load", kind: "number", cell: (hold) => number(hold.load) },
  { title: "Memory", kind: "number", cell: (hold) => size(sum(hold.slots, (slot) => slot.mem) || null) }, timed("Age", "age")];
const WAITING_HOLDS = [PLACE, HOLD, USER, REASON, timed("Waited", "waited")];

const jobTable = (name, columns) => (list, none) =>
  list.count ? someOf(name, list, (rows) => table(columns, rows, (job) => job.id)) : empty(none);
const holdTable = (name, columns, list) =>
  someOf(name, list, (rows) => table(columns, rows, (hold) => `${hold.user} ${hold.key}`));
const waitingTable = jobTable("waiting", WAITING);
export const runningTable = jobTable("running", RUNNING);
export const endedTable = jobTable("finished", ENDED);

export const holdsTable = (list) => holdTable("holds", HOLDS, list);

// The dates include the last day.
const period = ({ since, first, last }) => ({ since: first ? midnight(first) : since, until: last && midnight(last, 1) });

export default {
  title: "Jobs",
  live: "/live/jobs",
  every: 2000,
  query: ({ params }) => ({ ...params, ...period(params) }),
  head: ({ params }) => [
    h("h1", "Jobs"), search("Search jobs"), whose(), toggle("Only failures", "failed"),
    choice("Period", "since", params.first || params.last ? [["", "Finished on these days"], ...PERIODS.slice(1)] : PERIODS, { first: null, last: null }),
    dateInput("From", "first"), dateInput("To", "last"),
  ],
  body({ data: { waiting, waiting_holds: waitingHolds, running, holds, ended }, params }) {
    const none = (words) => (isFiltered("q", "user") ? "None matches." : words);
    const { since = "2000-01-01", until } = period(params);
    const csv = url("/live/csv/history", { since, until, user: params.user, failed: params.failed, search: params.q });
    const count = (list) => number(list.count);
    return [
      !isFiltered("failed", "first", "last", "before") && [
        section("Waiting", number(waiting.count + waitingHolds.count),
          (waiting.count || !waitingHolds.count) && waitingTable(waiting, none("Nothing is waiting.")),
          waitingHolds.count > 0 && holdTable("waiting-holds", WAITING_HOLDS, waitingHolds)),
        section("Running", count(running), runningTable(running, none("Nothing is running."))),
        holds.count > 0 && section("Holds with no job", count(holds), holdsTable(holds)),
      ],
      section("Finished", ["the latest first · ", h("a", { href: csv, download: "" }, "CSV")],
        endedTable(ended, none(`No job ${params.failed ? "failed" : "finished"} in this period.`))),
    ];
  },
};
