// The turns so far, and the one request that may be running.

import { streamCompletion } from "../api/completions.js";
import { GatewayError } from "../api/gateway.js";
import { randomId, pollStage } from "../api/polling.js";
import { blamedFile, explain } from "./failures.js";
import { Turn } from "./turn.js";

/**
 * It fires "change" when a turn is added, ends or is taken away, and "unsent" with the files of a
 * turn that later requests will leave out.
 */
export class Conversation extends EventTarget {
  turns = [];
  #request = null;

  get running() {
    return this.turns.find((turn) => turn.isRunning);
  }

  get history() {
    return this.turns.filter((turn) => turn.isInHistory);
  }

  /** Starts a turn, after stopping any that is running. `fields` go into its request. */
  send(prompt, fields) {
    this.stop();
    const turn = new Turn(prompt);
    const { history } = this;
    this.turns.push(turn);
    this.#changed();
    this.#answer(turn, history, fields);
  }

  stop() {
    const { running } = this;
    if (!running) return;
    running.end("stopped");
    this.#request.abort();
    this.#giveBack(running);
    this.#changed();
  }

  remove(turn) {
    this.turns = this.turns.filter((each) => each !== turn);
    this.#changed();
  }

  clear() {
    this.running?.end("stopped");
    this.#request?.abort();
    this.turns = [];
    this.#changed();
  }

  async #answer(turn, history, fields) {
    const request = new AbortController();
    this.#request = request;
    const progressId = randomId();
    const earlier = history.flatMap((each) => [...each.promptMessages(), each.answerMessage()]);
    const body = {
      messages: [...earlier, ...turn.promptMessages()],
      temperature: 0,
      separate_reasoning: true,
      progress_id: progressId,
      ...fields,
    };
    pollStage(progressId, {
      onStage: (stage) => turn.setStage(stage),
      isRunning: () => turn.isRunning,
    });
    try {
      for await (const chunk of streamCompletion(body, request.signal)) turn.addChunk(chunk);
      if (turn.isRunning) throw new GatewayError("stream"); // it gave no finish reason
      this.#giveBack(turn);
    } catch (error) {
      request.abort();
      if (turn.isRunning) {
        const attachments = [...history, turn].flatMap((each) => each.attachments);
        turn.fail(explain(error, attachments), error);
        this.#giveBack(turn, blamedFile(error, attachments));
      }
    }
    this.#changed();
  }

  #giveBack(turn, spoilt = null) {
    if (turn.isInHistory) return;
    const detail = turn.attachments.filter((each) => each !== spoilt);
    this.dispatchEvent(new CustomEvent("unsent", { detail }));
  }

  #changed() {
    this.dispatchEvent(new Event("change"));
  }
}
