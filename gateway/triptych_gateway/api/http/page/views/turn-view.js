// Shows one turn: its question and attachments, its answer, and how that answer ended.

import { button, byId, element, setText } from "../dom.js";
import { ProgressLine } from "./progress.js";
import { tile } from "./tiles.js";
import { timingsView } from "./timings.js";
import { ToolCalls } from "./tool-calls.js";

const LEFT_OUT = "The model will not see this question again.";

export class TurnView {
  #turn;
  #thoughts = element("p", { dir: "auto" });
  #reasoning = element(
    "details",
    { className: "reasoning", open: true },
    element("summary", {}, "Reasoning"),
    this.#thoughts,
  );
  #answer = element("p", { className: "answer", dir: "auto" });
  #failure = element("p", { className: "failure", role: "alert" });
  #mark = element("p", { className: "mark" });
  #requestId = element("p", { className: "note" });
  #actions = element("div", { className: "actions", hidden: true });
  #retry;
  #calls;
  #progress;
  #timings = null;

  constructor(turn, { retry, edit, sendResults }) {
    this.#turn = turn;
    this.#calls = new ToolCalls(sendResults);
    this.#progress = new ProgressLine(turn);
    this.#retry = button("Try again", () => retry(turn));
    this.#actions.append(this.#retry);
    if (!turn.prompt.results) this.#actions.append(button("Edit", () => edit(turn)));
    this.element = element(
      "article",
      { className: "turn" },
      promptView(turn),
      this.#reasoning,
      this.#answer,
      this.#calls.element,
      this.#progress.element,
      this.#failure,
      this.#requestId,
      this.#mark,
      this.#actions,
    );
    turn.addEventListener("change", () => this.#update());
    this.#update();
  }

  offerActions({ isLast, mayTakeResults }) {
    const { state, error, prompt } = this.#turn;
    // A tool's results cannot be edited, but the options that go with them can.
    this.#retry.hidden = Boolean(error?.isLasting && !prompt.results);
    this.#actions.hidden = !isLast || state === "running" || state === "complete";
    this.#calls.takeResults(mayTakeResults);
  }

  #update() {
    const turn = this.#turn;
    const isNewState = this.element.dataset.state !== turn.state;
    this.element.dataset.state = turn.state;
    this.element.classList.toggle("left-out", !turn.isRunning && !turn.isInHistory);
    this.#reasoning.hidden = !turn.reasoning.trim();
    setText(this.#thoughts, turn.reasoning.trim());
    setText(this.#answer, turn.text.trim());
    setText(this.#failure, turn.failure);
    setText(this.#requestId, turn.error?.requestId ? `Request ${turn.error.requestId}` : "");
    setText(this.#mark, markOf(turn));
    this.#calls.show(turn.calls);
    this.#progress.update();
    if (turn.timings && turn.usage && !this.#timings) {
      this.#timings = timingsView(turn.timings, turn.usage);
      this.element.append(this.#timings);
    }
    if (isNewState) byId("announcement").textContent = announcementOf(turn);
  }
}

function promptView({ prompt, attachments }) {
  const bubble = (...children) => element("p", { className: "question", dir: "auto" }, ...children);
  const results = (prompt.results ?? []).map(({ call, text }) =>
    bubble(element("span", { className: "note" }, `Result of ${call.function.name}`), text),
  );
  const tiles = attachments.map((each) => tile(each, each.pages && `Pages ${each.pages}`));
  return element(
    "div",
    { className: "prompt" },
    element("ul", { className: "tiles", ariaLabel: "Attachments" }, ...tiles),
    prompt.text && bubble(prompt.text),
    ...results,
  );
}

/** What the reader must know so as not to take the answer for more than it is. */
function markOf(turn) {
  if (turn.isRunning) return "";
  if (turn.state === "complete") return turn.hasAnswer ? "" : "The model gave an empty answer.";
  const reason = {
    cut: "Incomplete: the answer reached the length limit.",
    stopped: "Incomplete: you stopped the answer.",
    failed:
      turn.hasAnswer || turn.reasoning ? "Incomplete: the answer broke off." : "Not answered.",
  }[turn.state];
  return turn.isInHistory ? reason : `${reason} ${LEFT_OUT}`;
}

/** A screen reader gets the answer once, when it has ended, and not token by token. */
function announcementOf(turn) {
  if (turn.isRunning) return "Working.";
  const calls = turn.calls.map((call) => `The model calls ${call.function.name}.`);
  return [markOf(turn), turn.text, ...calls].join(" ");
}
