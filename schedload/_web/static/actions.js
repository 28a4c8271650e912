// Asking before a change, making it, and saying what came of it. Signing in is one too.

import { h, render } from "./dom.js";
import { request } from "./server.js";
import { poll, redraw, state } from "./state.js";
import { field, formError, formValues, showFault } from "./forms.js";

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

export function signInForm(onDone = () => {}) {
  const needsToken = state.viewer?.credentials ?? true;
  const error = state.own.signInError;
  async function submit(event) {
    event.preventDefault();
    const form = event.target;
    state.own.signInError = (await request("POST", "/live/sign-in", formValues(form))).error;
    if (!state.own.signInError) onDone();
    await poll();
    showFault(form);
  }
  return h("form.card.narrow", { key: "sign-in", onsubmit: submit, novalidate: true },
    h("h1", needsToken ? "Sign in" : "Your name"),
    needsToken
      ? h("p", "Use the token in your client.yaml, or ask an administrator for one.")
      : h("p", "This farm needs no sign-in. Your name goes on what you book."),
    needsToken && field("Token", "token", error, { type: "password", autocomplete: "current-password" }),
    field(needsToken ? "User name, only for a shared token" : "User name", "user", error,
      { autocomplete: "username" }),
    formError(error, ["token", "user"]),
    h("button.primary", needsToken ? "Sign in" : "Use this name"));
}

export async function signOut() {
  await request("POST", "/live/sign-out");
  poll();
}
