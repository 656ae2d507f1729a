// Shows where an answer's time went, and what the caches saved.

import { element } from "../dom.js";
import { count, duration, number } from "../format.js";

const STAGES = ["prepare", "encode", "prefill", "decode"];

export const totalSeconds = (timings) =>
  STAGES.reduce((sum, name) => sum + timings[`${name}_seconds`], 0);

/** The bar is full at the --longest-seconds of an element around it, so turns can be compared. */
export function timingsView(timings, usage) {
  const stages = STAGES.map((name) => ({ name, seconds: timings[`${name}_seconds`] }));
  const total = totalSeconds(timings);
  const segments = stages.map(({ name, seconds }) => {
    const segment = element("span", { className: name });
    segment.style.width = `${(100 * seconds) / total}%`;
    return segment;
  });
  const bar = element("div", { className: "bar", ariaHidden: "true" }, ...segments);
  bar.style.width = `calc(100% * ${total} / var(--longest-seconds))`;
  return element(
    "div",
    { className: "timings" },
    bar,
    element("ul", { ariaLabel: "Time in each stage" }, ...stages.map(legendItem)),
    element("p", { className: "savings" }, savings(usage)),
  );
}

function legendItem({ name, seconds }) {
  return element(
    "li",
    { className: seconds ? name : "skipped" },
    element("span", { className: "dot" }),
    `${name} `,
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
