// Asking before a change, making it, and saying what came of it.

import { h, render } from "./dom.js";
import { request } from "./server.js";
import { poll, redraw, state } from "./state.js";

const dialog = document.querySelector("dialog");

export function notify(text, isError = false) {
  state.notice = { text, isError };
  redraw();
}

// Whether to offer a change to something of this user's. The chooser has the last word.
export const mayChange = (user) => state.viewer.admin || state.viewer.user === user;

// Gives the error, if there is one.
export async function change(method, path, body, done) {
  const { error, warnings } = await request(method, `/api/v1/${path}`, body);
  if (!error) notify([done, ...warnings].join("\n"));
  poll();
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
    notify("Working…");
    const error = await change(method, path, undefined, done);
    if (error) notify(error.message, true);
  }
  const onclick = () => ask({ label, what, detail }, proceed);
  return h("button.small", { onclick, "aria-label": `${label} ${what}` }, label);
}

// A command, with a button that copies it.
export function copyable(command) {
  async function copy({ target }) {
    try {
      await navigator.clipboard.writeText(command);
      notify("Copied.");
    } catch {
      getSelection().selectAllChildren(target.previousSibling);
      notify("The browser would not copy it. It is selected: press Ctrl-C.", true);
    }
  }
  return h("div.copy", h("pre", command), h("button", { type: "button", onclick: copy }, "Copy"));
}
