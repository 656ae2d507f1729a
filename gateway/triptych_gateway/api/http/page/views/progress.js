// Shows that an answer is being worked on, in which stage, and for how long.

import { element, setText } from "../dom.js";

const TICK_MS = 100;
const STAGE_LABELS = {
  prepare: "Preparing the prompt",
  encode: "Encoding the attachments",
  prefill: "Prefill is reading the prompt",
  decode: "Decode is writing the answer",
  waiting: "Waiting for a worker",
};

export class ProgressLine {
  #label = element("span");
  #clock = element("span", { className: "clock", role: "timer" });
  #ticking = setInterval(() => this.update(), TICK_MS);
  #turn;
  element = element("p", {}, element("span", { className: "dot" }), this.#label, this.#clock);

  constructor(turn) {
    this.#turn = turn;
  }

  update() {
    const { isRunning, stage, startedAt } = this.#turn;
    if (!isRunning) {
      clearInterval(this.#ticking);
      this.element.remove();
      return;
    }
    this.element.className = `progress ${stage ?? ""}`;
    setText(this.#label, STAGE_LABELS[stage] ?? "Working");
    setText(this.#clock, `${((performance.now() - startedAt) / 1000).toFixed(1)} s`);
  }
}
