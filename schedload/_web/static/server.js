// Requests to rweb.

import { inWords } from "./format.js";

const PATIENCE_MS = 60_000;

// Parameters with no value are left out.
export function url(path, params = {}) {
  const given = Object.entries(params).filter(([, value]) => value || value === 0);
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

// Whether rweb or the chooser gave no answer.
export const isLost = (error) => Boolean(error) && !(error.status > 0 && error.status < 502);

// Gives `answer` and `warnings`; or `error`, with a `status`, a `message` and perhaps a `field`.
export async function request(method, path, body) {
  try {
    const response = await fetch(path, {
      method,
      headers: { "Schedload-Page": "1" },
      body: body && JSON.stringify(body),
      signal: AbortSignal.timeout(PATIENCE_MS),
    });
    const answer = await response.json();
    const warnings = JSON.parse(response.headers.get("Schedload-Warnings") ?? "[]");
    if (answer.error?.parts) answer.error.message = inWords(answer.error.parts);
    return answer.error ? answer : { answer, warnings: warnings.map(inWords) };
  } catch {
    return { error: { status: 0, message: "rweb is not answering" } };
  }
}
