// Asking before a change, making it, and saying what came of it.

import { h, render } from "./dom.js";
import { isLost, request } from "./server.js";
import { isStale, poll, redraw, state } from "./state.js";

const dialog = document.querySelector("dialog");

const NOTICE_MS = 8000;
let noticeTimer;

export function forgetNotice() {
  state.notice = null;
  redraw();
}

// Unless it `stays`, it goes by itself once it has been up for a while on a live page.
export function notify(text, isError = false, { stays = isError } = {}) {
  clearTimeout(noticeTimer);
  const expire = () => (isStale() ? (noticeTimer = setTimeout(expire, NOTICE_MS)) : forgetNotice());
  if (!stays) noticeTimer = setTimeout(expire, NOTICE_MS);
  state.notice = { text, isError };
  redraw();
}

// Whether to offer a change to something of this user's. The chooser has the last word.
export const mayChange = (user) => state.viewer.admin || state.viewer.user === user;

// Gives the error, if there is one. `done` is the words for success, or a function of the answer.
export async function change(method, path, body, done) {
  const { answer, error, warnings } = await request(method, `/api/v1/${path}`, body);
  poll();
  if (!error) {
    notify([typeof done === "function" ? done(answer) : done, ...warnings].join("\n"), false, { stays: warnings.length > 0 });
  } else if (isLost(error)) {
    return { ...error, message: "No answer came, so this may or may not have been done. The page shows how things stand once it is live." };
  }
  return error;
}

// Asks, and calls `proceed` if the answer is yes.
export function ask({ label, what, detail }, proceed) {
  function agree() {
    dialog.close();
    proceed();
  }
  dialog.replaceChildren();
  dialog.ariaLabel = `${label} ${what}?`;
  render(
    dialog,
    h("h2", `${label} ${what}?`),
    h("p.wrap", detail),
    h("div.row",
      h("button", { onclick: () => dialog.close(), autofocus: true }, "Keep it"),
      h("button.danger", { onclick: agree }, `Yes, ${label.toLowerCase()}`)),
  );
  dialog.showModal();
}

// A button that asks, and then makes a change that takes no body.
export function confirmButton({ label, what, detail, method, path, done }) {
  async function proceed() {
    notify("Working…", false, { stays: true });
    const error = await change(method, path, undefined, done);
    if (error) notify(error.message, true, { stays: !isLost(error) });
  }
  const onclick = () => ask({ label, what, detail }, proceed);
  return h("button.small", { onclick, "aria-label": `${label} ${what}` }, label);
}

// A command, with a button that copies it. `latest` gives it afresh, or nothing if there is none.
export function copyable(command, latest = () => command) {
  async function copy({ target }) {
    const text = await latest();
    if (!text) return;
    try {
      await navigator.clipboard.writeText(text);
      notify("Copied.");
    } catch {
      getSelection().selectAllChildren(target.previousSibling);
      notify("The browser would not copy it. It is selected: press Ctrl-C.", true);
    }
  }
  return h("div.copy", h("pre", command), h("button", { type: "button", onclick: copy }, "Copy"));
}
