// The frame around every page: the links, who is looking, and whether the figures are live.

import { h, render } from "./dom.js";
import { duration, exactClock } from "./format.js";
import farm from "./pages/farm.js";
import gpus from "./pages/gpus.js";
import host from "./pages/host.js";
import jobs from "./pages/jobs.js";
import reservations from "./pages/reservations.js";
import usage from "./pages/usage.js";
import where from "./pages/where.js";
import { hasLink, setSigningIn, showRefusal, signInForm, signOut, spendLink } from "./sign_in.js";
import { go, isStale, poll, redraw, start, state } from "./state.js";

// A page has a `title`, the route of its data (`live`) and the milliseconds between polls
// (`every`). Its `head` is drawn at once, and its `body` when there is data.
const PAGES = {
  "/": farm,
  "/gpus": gpus,
  "/jobs": jobs,
  "/where": where,
  "/reservations": reservations,
  "/usage": usage,
};
// Figures that are older than this are not called live.
const LIVE_SECONDS = 4;

function findPage(path) {
  if (!path.startsWith("/hosts/")) return { page: PAGES[path] };
  // Unlike decodeURIComponent, this takes a malformed address.
  return { page: host, name: new URLSearchParams(`name=${path.slice(7)}`).get("name") };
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
  if (isStale() || isLost()) return h("span.pulse.lost", "Not live");
  if (!state.data) return null;
  return state.age > LIVE_SECONDS ? h("span.pulse.slow", `${duration(state.age)} old`) : h("span.pulse", "Live");
}

const isLost = () => state.error && !(state.error.status > 0 && state.error.status < 502);

function banner() {
  const { error, page } = state;
  if (!isLost() && !isStale()) {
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
  const dismiss = () => {
    state.notice = null;
    redraw();
  };
  return h("div.notices", { role: "status" }, state.notice &&
    h("div.notice", { class: state.notice.isError && "bad" },
      h("p.wrap", state.notice.text), h("button.small", { onclick: dismiss }, "Close")));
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
    go(href);
  }
});

addEventListener("keydown", (event) => {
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
