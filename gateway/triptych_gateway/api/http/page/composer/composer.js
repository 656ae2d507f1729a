// The form in which a question is written, sent and stopped.

import { byId } from "../dom.js";
import { onFiles } from "./file-sources.js";
import { Options } from "./options.js";
import { Tray } from "./tray.js";

export class Composer {
  #conversation;
  #question = byId("question");
  #notice = byId("notice");
  #stop = byId("stop");
  #options = new Options();
  #tray = new Tray({
    onRefusal: (reason) => this.#notice.append(`${reason}\n`),
    onRemove: () => this.focus(),
  });

  constructor(conversation) {
    this.#conversation = conversation;
    conversation.addEventListener("change", () => this.#showStop());
    onFiles((files, folderNames) => {
      this.#notice.replaceChildren();
      this.#tray.addFiles(files, folderNames);
      this.focus();
    });
    byId("composer").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#ask();
    });
    this.#question.addEventListener("keydown", (event) => {
      // While an input method composes a word, Enter only accepts the word.
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.#ask();
    });
    this.#stop.addEventListener("click", () => conversation.stop());
    document.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !event.isComposing) conversation.stop();
    });
  }

  focus() {
    this.#question.focus();
  }

  retry(turn) {
    if (!this.#checkOptions()) return;
    this.#conversation.remove(turn);
    this.#send(turn.prompt);
  }

  /** Takes a question back out of the conversation, and puts it before any draft. */
  edit(turn) {
    this.#conversation.remove(turn);
    this.#question.value = [turn.prompt.text, this.#question.value].filter(Boolean).join("\n");
    this.#tray.restore(turn.attachments);
    this.focus();
  }

  sendResults(results) {
    if (this.#checkOptions()) this.#send({ results });
  }

  async #ask() {
    // A question must not go without a file that the user believes to be with it.
    if (!(await this.#tray.finishReading())) return;
    const text = this.#question.value.trim();
    let { attachments } = this.#tray;
    if (!text && !attachments.length) return this.focus();
    if (!this.#checkOptions()) return;
    if (!attachments.length) attachments = this.#unansweredAttachments();
    this.#send({ text, attachments });
    this.#question.value = "";
    this.#tray.clear();
  }

  /** A question replaced before its first word hands its files on, or they would be lost. */
  #unansweredAttachments() {
    const { running } = this.#conversation;
    return running && !running.hasAnswer ? running.attachments : [];
  }

  /** Says whether the options can be sent, and tells the user if they cannot. */
  #checkOptions() {
    const problem = this.#options.findProblem();
    this.#notice.textContent = problem;
    return !problem;
  }

  #send(prompt) {
    const fields = this.#options.requestFields(prompt);
    this.#conversation.send({ ...prompt, detail: this.#options.detail }, fields);
    this.focus();
  }

  #showStop() {
    const isRunning = Boolean(this.#conversation.running);
    if (!isRunning && document.activeElement === this.#stop) this.focus();
    this.#stop.hidden = !isRunning;
  }
}
