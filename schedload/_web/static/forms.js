// Forms, and the controls that keep a page's filters in its address.

import { h } from "./dom.js";
import { setParams, state } from "./state.js";

const TYPING_MS = 150;
const FIRST_PAGE = { page: null, before: null };
let typing;

// Empty fields are left out.
export function formValues(form) {
  const values = [...new FormData(form)].map(([name, value]) => [name, value.trim()]);
  return Object.fromEntries(values.filter(([, value]) => value));
}

// An input with its label and, if `error` is about it, the message.
export function field(label, name, error, { wide, ...props } = {}) {
  const isAtFault = error?.field === name;
  const about = isAtFault ? { "aria-invalid": "true", "aria-describedby": `${name}-error` } : {};
  const typed = { name, id: name, autocomplete: "off", autocapitalize: "off", spellcheck: "false" };
  return h("div.field", { key: name, class: wide && "wide" },
    h("label", { for: name }, label),
    h("input", { ...typed, ...about, ...props }),
    isAtFault && h("p.error", { id: `${name}-error`, role: "alert", class: error.code === "expression" && "exact" }, error.message));
}

// The message of an error that is about none of these fields.
export function formError(error, names) {
  return error && !names.includes(error.field) &&
    h("p.error.wide", { role: "alert" }, error.message);
}

export function showFault(form) {
  form.querySelector("[aria-invalid]")?.focus();
  form.querySelector(".error")?.scrollIntoView({ block: "nearest" });
}

export function search(placeholder) {
  function oninput({ target }) {
    clearTimeout(typing);
    typing = setTimeout(() => target.isConnected && setParams({ q: target.value, ...FIRST_PAGE }), TYPING_MS);
  }
  return h("input.search", { type: "search", placeholder, "aria-label": placeholder, value: state.params.q, oninput });
}

// `options` are pairs of a value and its words. The first is the default.
export function choice(label, name, options, alsoSet = {}) {
  const value = state.params[name] ?? options[0][0];
  const all = options.some(([one]) => one === value) ? options : [...options, [value, value]];
  const onchange = ({ target }) => setParams({ ...FIRST_PAGE, ...alsoSet, [name]: target.value });
  return h("select", { key: name, "aria-label": label, value, onchange },
    all.map(([one, words]) => h("option", { key: one, value: one }, words)));
}

export function toggle(label, name, value = "1") {
  const onchange = ({ target }) => setParams({ ...FIRST_PAGE, [name]: target.checked && value });
  return h("label.toggle", { key: name },
    h("input", { type: "checkbox", checked: state.params[name] === value, onchange }), label);
}

// The parameters `first` and `last` are days in the viewer's zone.
export function dateInput(label, name) {
  // A year that is still being typed is below the minimum.
  const onchange = ({ target }) => !target.validity.rangeUnderflow && setParams({ ...FIRST_PAGE, [name]: target.value });
  return h("label.toggle", { key: name }, label,
    h("input", { type: "date", min: "2002-01-01", max: "9999-12-31", value: state.params[name], onchange }));
}

// For a page that takes `user`.
export function whose() {
  const [chosen, viewer] = [state.params.user, state.viewer?.user];
  return (chosen || viewer) &&
    toggle(chosen && chosen !== viewer ? `Only ${chosen}` : "Only mine", "user", chosen || viewer);
}
