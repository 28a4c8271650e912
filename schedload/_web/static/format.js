// Numbers and times as people read them. Times are in the viewer's zone.

export const HOUR = 3600;
export const DAY = 24 * HOUR;
export const GB = 2 ** 30;
export const NONE = "–";

const numbers = [0, 1, 2].map(
  (digits) => new Intl.NumberFormat(undefined, { maximumFractionDigits: digits }),
);

export function number(value) {
  if (value === null || value === undefined) return NONE;
  return numbers[value >= 100 ? 0 : value >= 1 ? 1 : 2].format(value);
}

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : NONE);
export const sum = (rows, read) => rows.reduce((total, row) => total + (read(row) ?? 0), 0);

export function size(bytes) {
  if (typeof bytes !== "number") return NONE;
  const power = Math.min(5, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return number(bytes / 1024 ** power) + ["", "K", "M", "G", "T", "P"][power];
}

export function duration(seconds) {
  if (seconds === null || seconds === undefined) return NONE;
  const two = (unit, name, smaller, smallerName) =>
    `${Math.floor(seconds / unit)}${name} ${Math.floor((seconds % unit) / smaller)}${smallerName}`;
  if (seconds >= DAY) return two(DAY, "d", HOUR, "h");
  if (seconds >= HOUR) return two(HOUR, "h", 60, "m");
  return seconds >= 60 ? two(60, "m", 1, "s") : `${Math.floor(seconds)}s`;
}

function formatter(options) {
  const format = new Intl.DateTimeFormat(undefined, options);
  return (seconds) => format.format(Math.min(seconds, 253e9) * 1000);
}

const DATE = { weekday: "short", day: "numeric", month: "short" };
const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
export const day = formatter(DATE);
export const clock = formatter(CLOCK);
export const exactClock = formatter({ ...CLOCK, second: "2-digit" });
const nearTime = formatter({ ...DATE, ...CLOCK });
const farTime = formatter({ ...DATE, year: "numeric", ...CLOCK });
export const now = () => Date.now() / 1000;
export const time = (seconds) =>
  (Math.abs(seconds - now()) < 150 * DAY ? nearTime : farTime)(seconds);
export const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;

// As the value of an input of type datetime-local. Its first ten characters are a date's.
export function inputValue(seconds) {
  const offset = new Date(seconds * 1000).getTimezoneOffset() * 60;
  return new Date((seconds - offset) * 1000).toISOString().slice(0, 16);
}

// The start of a date, or of today if it is not one, or of a day that many days later.
export function midnight(date, later = 0) {
  const typed = new Date(`${date}T00:00`);
  const base = Number.isNaN(typed.getTime()) ? new Date() : typed;
  return new Date(base.getFullYear(), base.getMonth(), base.getDate() + later) / 1000;
}

// A message in parts, each of which is text or a time.
export const inWords = (parts) => parts.map((part) => (typeof part === "number" ? time(part) : part)).join("");

export const shortModel = (model) => (model ?? "").replace(/^NVIDIA (GeForce )?/, "");
