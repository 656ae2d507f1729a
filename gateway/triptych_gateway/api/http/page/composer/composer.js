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
    // Or the next question would be about files that the model never got.
    conversation.addEventListener("unsent", ({ detail }) => this.#tray.restore(detail));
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

  offerModels(status) {
    this.#options.offerModels(status);
  }

  focus() {
    this.#question.focus();
  }

  /** Its draft stays, since that may be meant for the new chat. */
  startAfresh() {
    this.#notice.replaceChildren();
    this.focus();
  }

  retry(turn) {
    if (!this.#checkOptions()) return;
    this.#tray.remove(turn.attachments);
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
    if (!text && !this.#tray.attachments.length) return this.focus();
    if (!this.#report(this.#tray.findProblem() || this.#options.findProblem())) return;
    this.#conversation.stop(); // which may give files back
    const { attachments } = this.#tray;
    this.#send({ text, attachments });
    this.#question.value = "";
    this.#tray.remove(attachments);
  }

  #checkOptions() {
    return this.#report(this.#options.findProblem());
  }

  /** Shows the problem, if there is one, and says whether to go on. */
  #report(problem) {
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
