// The open page's state: its address, its latest data, and the polling that keeps that live.

import { isLost, request, url } from "./server.js";

// Data is stale once a poll is this late.
const LATE_MS = 3000;

export const state = {
  page: null,
  params: {},
  viewer: null,
  data: null,
  warnings: [],
  // Why the last poll failed.
  error: null,
  // When the last good poll was answered, and how old its figures were then.
  answeredAt: 0,
  age: 0,
  // What the last change came to: its `text`, and whether it `isError`.
  notice: null,
  // For a page to keep things in, such as a form's error.
  own: {},
};

let draw;
let findPage;
let timer;
let latestPoll = 0;
// After Back, the browser cannot restore the place, since the page is empty until its data comes.
let scrollWhenDrawn = 0;

export const redraw = () => draw();
export const isStale = () =>
  Boolean(state.data && (state.error || Date.now() - state.answeredAt > state.page.every + LATE_MS));

export async function poll() {
  clearTimeout(timer);
  const { page, params } = state;
  const [number, began] = [++latestPoll, Date.now()];
  const { answer, error } = await request("GET", url(page.live, page.query?.(state) ?? params));
  if (number !== latestPoll) return;
  state.error = error ?? null;
  if (answer) {
    const { viewer, age, warnings, data } = answer;
    if (state.viewer && viewer.user !== state.viewer.user) state.notice = null;
    Object.assign(state, { viewer, age, warnings, answeredAt: Date.now() });
    state.data = page.merge ? page.merge(state.data, data) : data;
  } else if (!isLost(error)) {
    state.data = null;
    if (error.status === 401 && state.viewer) Object.assign(state, { viewer: null, notice: null });
  }
  draw();
  if (answer && scrollWhenDrawn) scrollTo(0, scrollWhenDrawn);
  scrollWhenDrawn = 0;
  if (!document.hidden) timer = setTimeout(poll, Math.max(200, began + page.every - Date.now()));
}

function open() {
  const path = location.pathname.replace(/(.)\/+$/, "$1");
  if (path !== location.pathname) history.replaceState(null, "", path + location.search);
  const { page, name } = findPage(path);
  const isNew = page !== state.page || name !== state.name;
  if (isNew) Object.assign(state, { data: null, error: null, notice: null, warnings: [], own: {} });
  if (isNew) scrollWhenDrawn = history.state?.scrollY;
  Object.assign(state, { page, name });
  state.params = Object.fromEntries([...new URLSearchParams(location.search)].filter(([, value]) => value));
  draw();
  if (isNew || !page.filtersItself) poll();
  return isNew;
}

export function go(address) {
  history.replaceState({ scrollY }, "");
  history.pushState(null, "", address);
  if (open()) {
    scrollTo(0, 0);
    document.querySelector("main").focus({ preventScroll: true });
  }
}

export const withParams = (changes) => url(location.pathname, { ...state.params, ...changes });

// Unlike `go`, it adds no step for the Back button.
export function setParams(changes) {
  history.replaceState(null, "", withParams(changes));
  open();
}

export function start(finder, drawer) {
  [findPage, draw] = [finder, drawer];
  addEventListener("popstate", open);
  document.addEventListener("visibilitychange", () => {
    draw();
    if (!document.hidden) poll();
  });
  setInterval(() => isStale() && !document.hidden && draw(), 500);
  open();
}
