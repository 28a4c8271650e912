// The frame around every page: the links, who is looking, and whether the figures are live.

import { forgetNotice } from "./actions.js";
import { h, render } from "./dom.js";
import { duration, exactClock } from "./format.js";
import farm from "./pages/farm.js";
import gpus from "./pages/gpus.js";
import host from "./pages/host.js";
import job from "./pages/job.js";
import jobs from "./pages/jobs.js";
import lists from "./pages/lists.js";
import reservations from "./pages/reservations.js";
import usage from "./pages/usage.js";
import where from "./pages/where.js";
import { isLost } from "./server.js";
import { hasLink, setSigningIn, showRefusal, signInForm, signOut, spendLink } from "./sign_in.js";
import { go, isStale, poll, start, state } from "./state.js";

// A page has a `title`, the route of its data (`live`) and the milliseconds between polls
// (`every`). Its `head` is drawn at once, and its `body` when there is data. `close` is for Escape,
// and says whether it had anything to close.
const PAGES = {
  "/": farm,
  "/gpus": gpus,
  "/jobs": jobs,
  "/where": where,
  "/reservations": reservations,
  "/usage": usage,
  "/lists": lists,
};
// Figures that are older than this are not called live.
const LIVE_SECONDS = 4;

// These show one thing, whose name follows in the address.
const NAMED_PAGES = { hosts: host, jobs: job, lists };
const NO_PAGE = {
  title: "No such page",
  live: "/live/listing",
  every: 60_000,
  query: () => ({}),
  head: () => h("h1", "No such page"),
  body: () => h("p.empty", "There is nothing at this address. ", h("a", { href: "/" }, "Go to the farm")),
};

function findPage(path) {
  const [, kind, name] = path.match(/^\/(\w+)\/([^/]+)$/) ?? [];
  if (!Object.hasOwn(NAMED_PAGES, kind)) return { page: PAGES[path] ?? NO_PAGE };
  // Unlike decodeURIComponent, this takes a malformed address.
  return { page: NAMED_PAGES[kind], name: new URLSearchParams(`name=${name}`).get("name") };
}

function account() {
  const { user, admin, credentials, signed_in: isSignedIn } = state.viewer;
  const toggle = () => setSigningIn(!state.own.isSigningIn);
  if (!credentials && admin) return h("button.plain", { onclick: toggle, title: "Change your name" }, user);
  return [
    user ? h("span.user", user) : credentials && h("button.small", { onclick: toggle }, "Sign in"),
    credentials && isSignedIn && h("button.small", { onclick: signOut }, "Sign out"),
  ];
}

function pulse() {
  if (isStale() || isLost(state.error)) return h("span.pulse.lost", "Not live");
  if (!state.data) return null;
  return state.age > LIVE_SECONDS ? h("span.pulse.slow", `${duration(state.age)} old`) : h("span.pulse", "Live");
}

function banner() {
  const { error, page } = state;
  if (!isLost(error) && !isStale()) {
    return error && !page.showsErrors && h("p.banner", { role: "alert" }, error.message);
  }
  const cause = !error ? "Waiting for an answer." : error.status ? "The chooser is not answering." : "rweb is not answering.";
  const since = exactClock(state.answeredAt / 1000 - state.age);
  return h("p.banner", { role: "alert" },
    h("strong", cause), state.data && ` The figures below are from ${since}.`, " This page keeps trying.",
    error?.status > 0 && h("small", error.message));
}

function content() {
  const { page, data, error } = state;
  const isSigningIn = Boolean(error?.status === 401 || state.own.isSigningIn);
  // It is hidden and not removed, so that its form keeps what was typed.
  const head = h("div.head", { key: page.live, hidden: isSigningIn }, page.head(state));
  if (isSigningIn) return [signInForm(), head];
  return [
    banner(),
    [state.viewer?.advice, ...state.warnings].filter(Boolean).map((text) => h("p.banner.mild", text)),
    head,
    data ? h("div.body", { key: `${page.live} body`, class: isStale() && "stale" }, page.body(state))
      : !error && h("p.empty", "Loading…"),
  ];
}

function notice() {
  return h("div.notices", { role: "status" }, state.notice &&
    h("div.notice", { class: state.notice.isError && "bad" },
      h("p.wrap", state.notice.text), h("button.small", { onclick: forgetNotice }, "Close")));
}

function draw() {
  const link = ([href, page]) => h("a", { href, "aria-current": page === state.page && "page" }, page.title);
  document.title = `${isStale() ? "(not live) " : ""}${state.name ?? state.page.title} · schedload`;
  render(
    document.getElementById("app"),
    h("a.skip", { href: "#main" }, "Skip to the content"),
    h("header",
      h("span.brand", h("img", { src: "/static/icon.svg", alt: "" }), "schedload"),
      h("nav", Object.entries(PAGES).map(link)),
      h("span.account", pulse(), state.viewer && account())),
    h("main", { id: "main", tabindex: -1 }, content()),
    notice(),
  );
}

addEventListener("click", (event) => {
  const href = event.target.closest("a[href]:not([download])")?.getAttribute("href");
  if (href?.startsWith("/") && !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey)) {
    event.preventDefault();
    const list = event.target.closest(".pager")?.closest("section");
    go(href);
    list?.scrollIntoView();
  }
});

// Escape closes the topmost thing. A dialog sees to that itself.
function closeTopmost() {
  if (state.own.isSigningIn && state.viewer) setSigningIn(false);
  else if (!state.page.close?.(state)) forgetNotice();
}

addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !document.querySelector("dialog[open]")) closeTopmost();
  if (event.key === "/" && !event.target.matches("input, select") && document.querySelector(".search")) {
    event.preventDefault();
    document.querySelector(".search").focus();
  }
});

// A link that is opened in a tab which already shows the site does not load the page again.
addEventListener("hashchange", async () => {
  if (!hasLink()) return;
  showRefusal(await spendLink());
  poll();
});

const refusal = hasLink() && (await spendLink());
start(findPage, draw);
showRefusal(refusal || null);
