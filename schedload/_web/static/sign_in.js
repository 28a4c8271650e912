// Signing in, by a link or by the form, and signing out.

import { copyable, forgetNotice, notify } from "./actions.js";
import { h } from "./dom.js";
import { field, formError, formValues, showFault } from "./forms.js";
import { request } from "./server.js";
import { poll, redraw, state } from "./state.js";

export function setSigningIn(isOn) {
  Object.assign(state.own, { isSigningIn: isOn, signInError: null });
  redraw();
  document.querySelector(isOn ? "form.narrow input" : "main").focus();
}

const signIn = async (values) => (await request("POST", "/live/sign-in", values)).error;

// Whether the address is a link from `rschedule login --web`.
export const hasLink = () => location.hash.startsWith("#link=");

// Takes the link out of the address and signs in with it. Gives the error, if there is one.
export function spendLink() {
  const link = location.hash;
  history.replaceState(null, "", location.pathname + location.search);
  return signIn({ token: link });
}

export function showRefusal(error) {
  Object.assign(state.own, { isSigningIn: Boolean(error), signInError: error });
}

function tokenFields(error) {
  // Only a farm that trusts stated names asks for one.
  state.own.asksName ||= error?.field === "user";
  return [
    h("h1", "Sign in"),
    h("p", "Run this in a terminal on one of the farm's machines, and open the link that it prints."),
    copyable(`rschedule login --web ${location.origin}`),
    h("p", "Or paste that link, or a token from an administrator."),
    field("Link or token", "token", error, { type: "password", autocomplete: "current-password" }),
    state.own.asksName && field("User name", "user", error, { autocomplete: "username" }),
    formError(error, ["token", "user"]),
  ];
}

const nameFields = (error) => [
  h("h1", "Your name"),
  h("p", "This farm needs no sign-in. An administrator may act under another name."),
  field("User name", "user", error, { autocomplete: "username" }),
  formError(error, ["user"]),
];

export function signInForm() {
  const needsToken = state.viewer?.credentials ?? true;
  async function submit(event) {
    event.preventDefault();
    const form = event.target;
    state.own.signInError = await signIn(formValues(form));
    if (!state.own.signInError) setSigningIn(false);
    await poll();
    showFault(form);
  }
  return h("form.card.narrow", { key: "sign-in", onsubmit: submit, novalidate: true },
    (needsToken ? tokenFields : nameFields)(state.own.signInError),
    h("div.row",
      h("button.primary", needsToken ? "Sign in" : "Use this name"),
      state.viewer && h("button", { type: "button", onclick: () => setSigningIn(false) }, "Not now")));
}

export async function signOut() {
  const { error } = await request("POST", "/live/sign-out");
  if (error) notify(`You are still signed in: ${error.message}.`, true);
  else forgetNotice();
  poll();
}
