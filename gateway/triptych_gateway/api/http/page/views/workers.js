// Shows the workers by stage, with their health and load, as /status gives them.

import { explain } from "../chat/failures.js";
import { byId, element, setText } from "../dom.js";
import { count, number, sentence } from "../format.js";

const STAGES = [
  { role: "encoder", className: "encode", title: "Encoder", job: "turns pictures into embeddings" },
  { role: "prefill", className: "prefill", title: "Prefill", job: "reads prompts" },
  { role: "decode", className: "decode", title: "Decode", job: "writes answers" },
];
const POOL_TITLES = { embeddings: "Embeddings", kv: "KV cache" };

export class WorkersPanel {
  #toggle = byId("show-workers");
  #readiness = byId("readiness");
  #stages = byId("stages");

  constructor() {
    this.#toggle.addEventListener("click", () => {
      this.#toggle.ariaExpanded = String(byId("workers").classList.toggle("open"));
    });
  }

  show({ model, ready, problem, workers }) {
    setText(byId("model"), model);
    const unhealthy = workers.filter((worker) => !worker.healthy).length;
    if (!ready) this.#summarise("down", sentence(`Not ready: ${problem}`));
    else if (unhealthy) this.#summarise("degraded", `Ready, with ${unhealthy} unhealthy.`);
    else this.#summarise("ready", "Ready. Every worker is healthy.");
    // A model may need only some of the stages, and only an admin is told of the workers.
    const stages = STAGES.filter(({ role }) => !ready || workers.some((each) => each.role === role))
      .map((stage) => stageView(stage, workers));
    const shown = this.#stages.children;
    while (shown.length > stages.length) this.#stages.lastChild.remove();
    // Only what has changed, so that an address can be selected and copied.
    stages.forEach((stage, index) => {
      if (!shown[index]) this.#stages.append(stage);
      else if (!shown[index].isEqualNode(stage)) shown[index].replaceWith(stage);
    });
  }

  /** The last status is taken away, since it may no longer be true. */
  showUnknown(error) {
    this.#summarise("unknown", explain(error));
    this.#stages.replaceChildren();
  }

  #summarise(health, text) {
    setText(this.#readiness, text);
    this.#readiness.dataset.health = this.#toggle.dataset.health = health;
    this.#toggle.ariaLabel = `Workers: ${health}`;
  }
}

function stageView({ role, className, title, job }, workers) {
  const cards = workers.filter((worker) => worker.role === role).map(workerView);
  return element(
    "section",
    { className: `stage ${className}` },
    element("h3", {}, title, " ", element("span", { className: "note" }, job)),
    cards.length
      ? element("ul", {}, ...cards)
      : element("p", { className: "problem" }, "No worker."),
  );
}

function workerView(worker) {
  const { address, healthy, problem, device } = worker;
  const hasAnswered = worker.pid !== null; // or its load is unknown, rather than zero
  return element(
    "li",
    { className: `worker ${healthy ? "healthy" : "unhealthy"}` },
    element(
      "p",
      { className: "heading" },
      element("span", { className: "address" }, address),
      element("span", { className: "health" }, healthy ? "healthy" : "unhealthy"),
    ),
    problem && element("p", { className: "problem" }, sentence(problem)),
    hasAnswered && element("p", { className: "load" }, `${loadOf(worker)} · ${device}`),
    ...Object.entries(worker.pools).map(poolView),
  );
}

function loadOf({ active_requests: active, waiting_requests: waiting, backlog_seconds: backlog }) {
  if (!active) return "Idle";
  const ahead = backlog >= 1 ? `, ${number(Math.round(backlog))} s of work` : "";
  return `${count(active, "request")}, ${number(waiting)} waiting${ahead}`;
}

function poolView([name, { used_rows: used, cached_rows: cached, total_rows: total }]) {
  const percent = (rows) => (100 * rows) / total;
  const label = (rows) => (rows && percent(rows) < 1 ? "<1%" : `${Math.round(percent(rows))}%`);
  const fill = element("span");
  fill.style.width = `${percent(used)}%`;
  return element(
    "div",
    { className: "pool" },
    element(
      "p",
      {},
      `${POOL_TITLES[name] ?? name}: ${label(used)} in use, ${label(cached)} cached`,
    ),
    element("div", { className: "bar", ariaHidden: "true" }, fill),
  );
}
