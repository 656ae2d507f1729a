// Asks for the API key, once the gateway has refused a call for want of it.

import { useKey } from "../api/gateway.js";
import { explain } from "../chat/failures.js";
import { byId } from "../dom.js";

export class KeyForm {
  #form = byId("key-form");
  #field = byId("key");
  #hint = byId("key-hint");

  constructor(onAccepted) {
    this.#form.addEventListener("submit", async (event) => {
      event.preventDefault();
      try {
        await useKey(this.#field.value.trim());
      } catch (error) {
        this.#hint.textContent = error.needsKey ? "The gateway refused that key." : explain(error);
        this.#field.select();
        return;
      }
      this.#form.hidden = true;
      this.#field.value = "";
      onAccepted();
    });
  }

  ask() {
    if (!this.#form.hidden) return;
    this.#form.hidden = false;
    this.#hint.textContent = "This gateway needs its key. The page keeps it only until you leave.";
    if (!byId("question").value) this.#field.focus(); // but not in the middle of a question
  }
}
