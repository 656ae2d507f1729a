// Writes numbers and lists for people to read.

const LOCALE = "en";

export const number = (value) => value.toLocaleString(LOCALE);

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export const list = (items) => new Intl.ListFormat(LOCALE).format(items);

export function megabytes(bytes) {
  return `${(bytes / 1e6).toLocaleString(LOCALE, { maximumSignificantDigits: 3 })} MB`;
}

export function duration(seconds) {
  if (seconds < 0.001) return "<1 ms";
  return seconds < 0.1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(2)} s`;
}

/** The gateway's messages have no capital and no full stop. */
export function sentence(text) {
  return text.charAt(0).toUpperCase() + text.slice(1) + (/[.?!]$/.test(text) ? "" : ".");
}
