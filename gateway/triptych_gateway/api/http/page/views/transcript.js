// Keeps the list of turns on screen in step with the conversation.

import { byId } from "../dom.js";
import { AutoScroll } from "./auto-scroll.js";
import { totalSeconds } from "./timings.js";
import { TurnView } from "./turn-view.js";

export class Transcript {
  #list = byId("turns");
  #scroll = new AutoScroll(byId("transcript"), this.#list);
  #views = new Map();
  #conversation;
  #actions;

  /** `actions` has what a turn's buttons do: retry(turn), edit(turn) and sendResults(results). */
  constructor(conversation, actions) {
    this.#conversation = conversation;
    this.#actions = actions;
    conversation.addEventListener("change", () => this.#update());
  }

  #update() {
    const { turns, history, running } = this.#conversation;
    for (const [turn, view] of this.#views) {
      if (turns.includes(turn)) continue;
      view.element.remove();
      this.#views.delete(turn);
    }
    for (const turn of turns) {
      const view = this.#views.get(turn) ?? this.#add(turn);
      view.offerActions({
        isLast: turn === turns.at(-1),
        mayTakeResults: turn === history.at(-1) && !running,
      });
    }
    const totals = turns.filter((turn) => turn.timings).map((turn) => totalSeconds(turn.timings));
    this.#list.style.setProperty("--longest-seconds", Math.max(0, ...totals));
    byId("welcome").hidden = turns.length > 0;
    if (!turns.length) byId("announcement").replaceChildren();
  }

  #add(turn) {
    const view = new TurnView(turn, this.#actions);
    this.#views.set(turn, view);
    this.#list.append(view.element);
    this.#scroll.follow();
    return view;
  }
}
