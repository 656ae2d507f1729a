// Shows where an answer's time went, and what the caches saved.

import { element } from "../dom.js";
import { count, duration, number } from "../format.js";

const STAGES = ["prepare", "encode", "prefill", "decode"];

export function timingsView(timings, usage) {
  const stages = STAGES.map((name) => ({ name, seconds: timings[`${name}_seconds`] }));
  const total = stages.reduce((sum, { seconds }) => sum + seconds, 0);
  const segments = stages.map(({ name, seconds }) => {
    const segment = element("span", { className: name });
    segment.style.width = `${(100 * seconds) / total}%`;
    return segment;
  });
  return element(
    "div",
    { className: "timings" },
    element("div", { className: "bar", ariaHidden: "true" }, ...segments),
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
