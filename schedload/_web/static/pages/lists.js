// Any listing of `rschedule`, by its columns.

import { h } from "../dom.js";
import { NONE, number, time } from "../format.js";
import { search } from "../forms.js";
import { empty, pager, section, table } from "../widgets.js";

const capital = (text) => text[0].toUpperCase() + text.slice(1);

export default {
  title: "Lists",
  live: "/live/listing",
  every: 5000,
  query: ({ name, params }) => ({ name, q: params.q, all: "rows", page: params.page }),
  head: ({ name }) => [h("h1.wrap", name ?? "Lists"), name && search("Search this list")],
  body({ name, data: { listings, columns, list, notes } }) {
    if (!name) {
      return section("What rschedule lists", null, h("dl.facts", Object.entries(listings).map(([one, summary]) =>
        h("div", { key: one }, h("dt", h("a", { href: `/lists/${one}` }, one)), h("dd", capital(summary))))));
    }
    const shown = columns.map(({ title, is_number: isNumber, is_time: isTime }, at) => ({
      title, kind: isNumber ? "number" : at === columns.length - 1 && "wrap long",
      cell: ([, cells]) => (cells[at] && isTime ? time(cells[at]) : cells[at]) || NONE,
    }));
    return [
      section(capital(listings[name]), [number(list.count), " · ", h("a", { href: `/live/csv/${name}`, download: "" }, "CSV")],
        list.count ? table(shown, [...list.rows.entries()], ([at]) => at, { stacks: false }) : empty("There is nothing to list."),
        pager(list, "rows")),
      notes.length > 0 && section("Notes", "times in text are UTC", h("pre.wrap.notes", notes.join("\n"))),
    ];
  },
};
