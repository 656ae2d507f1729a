// Shows an answer's tool calls, and lets the user type their results.

import { element } from "../dom.js";

export class ToolCalls {
  #entries = []; // each a call, and the field for its result
  #send = element("button", { className: "primary", hidden: true }, "Send results");
  element = element("form", { className: "calls", hidden: true }, this.#send);

  constructor(sendResults) {
    this.element.addEventListener("submit", (event) => {
      event.preventDefault();
      sendResults(this.#entries.map(({ call, field }) => ({ call, text: field.value })));
    });
  }

  show(calls) {
    for (const call of calls.slice(this.#entries.length)) this.#add(call);
  }

  /** Results can follow only the calls of the conversation's last answer. */
  takeResults(isPossible) {
    this.#send.hidden = !isPossible;
    for (const { field } of this.#entries) field.hidden = !isPossible;
  }

  #add(call) {
    const { name, arguments: written } = call.function;
    const label = `Result of ${name}`;
    const field = element("textarea", {
      rows: 1,
      ariaLabel: label,
      placeholder: label,
      hidden: true,
    });
    this.#entries.push({ call, field });
    this.#send.before(
      element(
        "div",
        { className: "call" },
        element("p", {}, "Calls ", element("b", {}, name)),
        element("pre", {}, written), // not parsed and indented, which would round large numbers
        field,
      ),
    );
    this.element.hidden = false;
  }
}
