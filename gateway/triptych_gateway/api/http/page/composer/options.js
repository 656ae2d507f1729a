// The options under the question box: model, detail, length and tools.

import { byId, element } from "../dom.js";
import { count } from "../format.js";

export class Options {
  #panel = byId("options");
  #toggle = byId("show-options");
  #model = byId("model-choice");
  #defaultModel = "";
  #lowDetail = byId("low-detail");
  #maxTokens = byId("max-tokens");
  #tools = byId("tools");
  #forceCall = byId("force-call");

  constructor() {
    this.#toggle.addEventListener("click", () => this.#setOpen(this.#panel.hidden));
    this.#panel.addEventListener("input", () => this.#summarise());
    this.#summarise();
  }

  /** Takes /status. A chosen model that has gone stays chosen, or another would answer unasked. */
  offerModels({ model, models }) {
    const chosen = this.#chosenModel;
    const names = [...new Set([model, ...Object.keys(models), chosen || model])];
    const shown = [...this.#model.options].map((option) => option.value);
    if (JSON.stringify(names) === JSON.stringify(shown)) return;
    this.#model.replaceChildren(...names.map((name) => element("option", { value: name }, name)));
    this.#model.value = chosen || model;
    this.#defaultModel = model;
    byId("model-field").hidden = names.length < 2;
    this.#summarise();
  }

  /** Empty unless it is another than the gateway's default. */
  get #chosenModel() {
    return this.#model.value === this.#defaultModel ? "" : this.#model.value;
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
      ...(this.#chosenModel && { model: this.#chosenModel }),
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
      this.#chosenModel,
      this.#lowDetail.checked && "low detail",
      this.#maxTokens.value && `at most ${count(this.#maxTokens.valueAsNumber, "token")}`,
      this.#tools.value.trim() && "tools",
    ];
    byId("options-summary").textContent = inForce.filter(Boolean).join(" · ");
  }
}
