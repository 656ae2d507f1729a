// The field under a document in which its pages are chosen.

import { countPages } from "../api/gateway.js";
import { pagesProblem } from "../chat/pages.js";
import { element } from "../dom.js";
import { count } from "../format.js";

export class PagesField {
  #attachment;
  #input;
  #total = null;

  constructor(attachment) {
    this.#attachment = attachment;
    this.#input = element("input", {
      value: attachment.pages,
      placeholder: "All, or like 2-3",
      ariaLabel: `Pages of ${attachment.name}`,
      oninput: ({ target }) => (attachment.pages = target.value.trim()),
    });
    const caption = element("span", {}, "Pages to read");
    this.element = element("label", { className: "pages" }, caption, this.#input);
    // If they cannot be counted, the question's own failure will say why.
    countPages(attachment.content).then(
      (total) => {
        this.#total = total;
        caption.textContent = `Which of ${count(total, "page")}?`;
      },
      () => {},
    );
  }

  /** If the choice is wrong, this takes the user to it and returns what to tell them. */
  findProblem() {
    const problem = pagesProblem(this.#attachment.pages, this.#total);
    if (problem) this.#input.focus();
    return problem && `${this.#attachment.name}: ${problem}`;
  }
}
