// "Where would this run?": a request, its explanation, and the command.

import { copyable } from "../actions.js";
import { h } from "../dom.js";
import { counted, number } from "../format.js";
import { field, formError, formValues, showFault } from "../forms.js";
import { isLost, url } from "../server.js";
import { go, poll, state } from "../state.js";
import { bar, hostLink, hostLinks, section } from "../widgets.js";

const FIELDS = [
  ["cpus", "CPUs", "1"], ["mem", "Memory", "16G"], ["gpus", "GPUs", "0"], ["gpu_mem", "GPU memory", "20G"],
  ["gpu_model", "GPU model", "A100"], ["use", "Licences", "vcs=1"], ["class", "Class", "sim"],
  ["pool", "Pool"], ["host", "Host"], ["count", "Copies", "1"], ["timeout", "Time limit", "4h"],
  ["account", "Account"], ["match", "Match expression", "mem_free > 8*GB", true],
  ["command", "Command", "make -j8", true],
];
const SWITCHES = [["gpu_shared", "Share a GPU"], ["mine", "Only hosts that I have reserved"]];

// Asks about what the form has now. Gives the command, unless the form is at fault.
async function explain() {
  const element = document.querySelector("form.where");
  const address = url("/where", formValues(element));
  if (address !== location.pathname + location.search) go(address);
  await poll();
  showFault(element);
  return !state.error && state.data.command;
}

function form({ params, error: failure }) {
  const error = isLost(failure) ? null : failure;
  async function submit(event) {
    event.preventDefault();
    await explain();
    document.querySelector(".verdict")?.scrollIntoView({ block: "nearest" }); // On a phone it is below the fold.
  }
  return h("form.card.grid.where", { onsubmit: submit, novalidate: true },
    FIELDS.map(([name, label, example, wide]) =>
      field(label, name, error, { value: params[name], placeholder: example && `e.g. ${example}`, wide })),
    h("div.row.wide", h("button.primary", "Explain"), SWITCHES.map(([name, label]) =>
      h("label.toggle", h("input", { type: "checkbox", name, value: "1", checked: Boolean(params[name]) }), label))),
    formError(error, FIELDS.map(([name]) => name)));
}

function verdict({ explanation, fits }) {
  if (explanation.outcome === "chosen") {
    return h("p.verdict.up", h("strong", "It would start now, on ", hostLinks(explanation.hostnames)),
      `There is room for ${counted(fits, "such job")}.`);
  }
  if (explanation.outcome === "not_now") {
    return h("p.verdict.slow", h("strong", "It would wait."), "The farm can run it, but not at this moment.");
  }
  return h("p.verdict.failed", h("strong", "It can never run on this farm."), explanation.heading);
}

function reasons({ hosts, remaining, conditions, nearest, winner, runner_up: second, notes }) {
  const step = (count, kind, words) => h("li", bar(hosts, [count, kind]), h("span.wrap", words));
  const rated = (words, host) => host && h("li", words, hostLink(host.hostname), `, rating ${number(host.rating)}`);
  return [
    notes.map((note) => h("p.wrap.reason", note)),
    hosts > 0 && h("ul.steps",
      conditions.map((one) => step(one.removed, "outside", one.text)),
      step(remaining, "up", `${number(remaining)} of ${counted(hosts, "host")} met every condition`)),
    h("ul.plain", rated("Best: ", winner), rated("Next best: ", second),
      nearest.map((miss) => h("li.wrap", "Near miss: ", hostLink(miss.hostname),
        miss.fails.map((fail) => `; needs ${fail.condition}, but ${fail.actual}`)))),
  ];
}

export default {
  title: "Where would this run?",
  live: "/live/where",
  every: 2000,
  showsErrors: true,
  head: (current) => [h("h1", "Where would this run?"), form(current)],
  body: ({ data }) => [
    section("Answer", "nothing is started or held", verdict(data), reasons(data.explanation)),
    section("Command", null, copyable(data.command, explain)),
  ],
};
