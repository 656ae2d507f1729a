// One exchange: what the user sent, and the answer as far as it has come.

import { contentPart } from "./attachments.js";

/**
 * `prompt` is a question, { text, attachments, detail }, or the results of the last answer's tool
 * calls, { results: [{ call, text }] }. A turn fires "change" whenever there is more to show.
 */
export class Turn extends EventTarget {
  /** "running", and in the end "complete", "cut" (at the length limit), "stopped" or "failed". */
  state = "running";
  startedAt = performance.now();
  stage = null;
  text = "";
  reasoning = "";
  calls = [];
  timings = null;
  usage = null;
  failure = "";
  error = null;
  #unfinishedCall = null;

  constructor(prompt) {
    super();
    this.prompt = prompt;
  }

  get attachments() {
    return this.prompt.attachments ?? [];
  }

  get isRunning() {
    return this.state === "running";
  }

  get hasAnswer() {
    return Boolean(this.text.trim() || this.calls.length);
  }

  /** Whether later requests hold this turn. One that failed could make them all fail. */
  get isInHistory() {
    if (this.state === "cut" || this.state === "stopped") return this.hasAnswer;
    return this.state === "complete";
  }

  setStage(stage) {
    this.stage = stage;
    this.#changed();
  }

  addChunk({ choices: [choice], timings, usage }) {
    this.timings = timings ?? this.timings;
    this.usage = usage ?? this.usage;
    if (choice && this.isRunning) {
      this.text += choice.delta.content ?? "";
      this.reasoning += choice.delta.reasoning_content ?? "";
      for (const piece of choice.delta.tool_calls ?? []) this.#addToCall(piece);
      if (choice.finish_reason) this.state = choice.finish_reason === "length" ? "cut" : "complete";
    }
    this.#changed();
  }

  /** A long call comes in pieces, and its arguments are JSON only once it is whole. */
  #addToCall(piece) {
    if (piece.id) this.#unfinishedCall = piece;
    else this.#unfinishedCall.function.arguments += piece.function.arguments;
    if (!piece.function.arguments.endsWith("}")) return;
    try {
      JSON.parse(this.#unfinishedCall.function.arguments);
      this.calls.push(this.#unfinishedCall);
    } catch {
      // That brace was an inner one.
    }
  }

  /** Ends a turn that the model has not ended. */
  end(state) {
    this.state = state;
    this.#changed();
  }

  /** `failure` is the error in words for the user. */
  fail(failure, error) {
    Object.assign(this, { failure, error });
    this.end("failed");
  }

  promptMessages() {
    const { results, text, detail } = this.prompt;
    if (results) {
      return results.map(({ call, text }) => ({
        role: "tool",
        tool_call_id: call.id,
        content: text,
      }));
    }
    const content = this.attachments.map((attachment) => contentPart(attachment, detail));
    if (text) content.push({ type: "text", text });
    return [{ role: "user", content }];
  }

  answerMessage() {
    return {
      role: "assistant",
      content: this.text,
      ...(this.reasoning && { reasoning_content: this.reasoning }),
      ...(this.calls.length && { tool_calls: this.calls }),
    };
  }

  #changed() {
    this.dispatchEvent(new Event("change"));
  }
}
