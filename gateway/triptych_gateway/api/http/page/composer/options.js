// The options under the question box: detail, length and tools.

import { byId } from "../dom.js";
import { count } from "../format.js";

export class Options {
  #panel = byId("options");
  #toggle = byId("show-options");
  #lowDetail = byId("low-detail");
  #maxTokens = byId("max-tokens");
  #tools = byId("tools");
  #forceCall = byId("force-call");

  constructor() {
    this.#toggle.addEventListener("click", () => this.#setOpen(this.#panel.hidden));
    this.#panel.addEventListener("input", () => this.#summarise());
    this.#summarise();
  }

  get detail() {
    return this.#lowDetail.checked ? "low" : "high";
  }

  /** If an option is wrong, this takes the user to it and returns what to tell them. */
  findProblem() {
    if (!this.#maxTokens.validity.valid) {
      this.#goTo(this.#maxTokens);
      return "The most tokens in an answer must be a whole number from 1 up, or empty.";
    }
    try {
      if (this.#readTools().length || !this.#forceCall.checked) return "";
      this.#goTo(this.#tools);
      return "The model cannot be made to call a tool until you give it one.";
    } catch (error) {
      this.#goTo(this.#tools);
      return `The tools must be a JSON list: ${error.message}.`;
    }
  }

  requestFields(prompt) {
    const tools = this.#readTools();
    // After a call's result the model must be free to answer, or it would call for ever.
    const isForced = this.#forceCall.checked && !prompt.results;
    return {
      ...(this.#maxTokens.value && { max_tokens: this.#maxTokens.valueAsNumber }),
      ...(tools.length && { tools, tool_choice: isForced ? "required" : "auto" }),
    };
  }

  #readTools() {
    const tools = JSON.parse(this.#tools.value.trim() || "[]");
    if (!Array.isArray(tools)) throw new Error("put them between [ and ]");
    return tools;
  }

  #goTo(field) {
    this.#setOpen(true);
    field.focus();
  }

  #setOpen(isOpen) {
    this.#panel.hidden = !isOpen;
    this.#toggle.ariaExpanded = String(isOpen);
  }

  /** Options that change the answer stay in sight while the panel is closed. */
  #summarise() {
    const inForce = [
      this.#lowDetail.checked && "low detail",
      this.#maxTokens.value && `at most ${count(this.#maxTokens.valueAsNumber, "token")}`,
      this.#tools.value.trim() && "tools",
    ];
    byId("options-summary").textContent = inForce.filter(Boolean).join(" · ");
  }
}
