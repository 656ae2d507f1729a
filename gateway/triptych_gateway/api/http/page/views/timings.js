// Shows where an answer's time went, and what the caches saved.

import { element } from "../dom.js";
import { count, duration, number } from "../format.js";

// In the order in which a request meets them.
const PARTS = [
  { field: "prepare", className: "prepare", label: "prepare" },
  { field: "worker_wait", className: "prepare wait", label: "waiting for a worker" },
  ...["encode", "prefill", "decode"].flatMap((stage) => [
    { field: `${stage}_wait`, className: `${stage} wait`, label: `waiting for ${stage}` },
    { field: stage, className: stage, label: stage },
  ]),
];
const NOTABLE_WAIT_SECONDS = 0.05; // every call takes a few milliseconds to arrive

export const totalSeconds = (timings) => Object.values(timings).reduce((sum, each) => sum + each);

/** The bar is full at the --longest-seconds of an element around it, so turns can be compared. */
export function timingsView(timings, usage) {
  const parts = PARTS.map((part) => ({ ...part, seconds: timings[`${part.field}_seconds`] ?? 0 }));
  const listed = parts.filter(
    ({ field, seconds }) => !field.endsWith("_wait") || seconds >= NOTABLE_WAIT_SECONDS,
  );
  const total = totalSeconds(timings);
  const segments = parts.map(({ className, seconds }) => {
    const segment = element("span", { className });
    segment.style.width = `${(100 * seconds) / total}%`;
    return segment;
  });
  const bar = element("div", { className: "bar", ariaHidden: "true" }, ...segments);
  bar.style.width = `calc(100% * ${total} / var(--longest-seconds))`;
  return element(
    "div",
    { className: "timings" },
    bar,
    element("ul", { ariaLabel: "Time in each stage" }, ...listed.map(legendItem)),
    element("p", { className: "savings" }, savings(usage)),
  );
}

function legendItem({ className, label, seconds }) {
  return element(
    "li",
    { className: seconds ? className : "skipped" },
    element("span", { className: "dot" }),
    `${label} `,
    element("b", {}, seconds ? duration(seconds) : "skipped"),
  );
}

function savings(usage) {
  const cached = usage.prompt_tokens_details.cached_tokens;
  const prompt = count(usage.prompt_tokens, "prompt token");
  const written = `Wrote ${count(usage.completion_tokens, "token")}.`;
  if (!cached) return `Read all ${prompt} afresh. ${written}`;
  const percent = Math.floor((100 * cached) / usage.prompt_tokens);
  return `The caches saved reading ${number(cached)} of ${prompt} (${percent}%). ${written}`;
}
