// The attachments that will go with the next question.

import { getJson } from "../api/gateway.js";
import { readAttachment } from "../chat/attachments.js";
import { button, byId } from "../dom.js";
import { tile } from "../views/tiles.js";
import { PagesField } from "./pages-field.js";

export class Tray {
  #list = byId("tray");
  #entries = new Map(); // { attachment, item, pages } by the attachment's id
  #reading = Promise.resolve();
  #refusals = 0;
  #onRefusal;
  #onRemove;

  constructor({ onRefusal, onRemove }) {
    this.#onRefusal = onRefusal;
    this.#onRemove = onRemove;
  }

  get attachments() {
    return [...this.#entries.values()].map((entry) => entry.attachment);
  }

  addFiles(files, folderNames) {
    for (const name of folderNames) {
      this.#refuse(`${name} is a folder. Attach the files inside it.`);
    }
    // One after another, so that a large file keeps its place before a small one.
    this.#reading = this.#reading.then(() => this.#read(files));
  }

  /** Waits for the files that are still being read, and says whether all were taken. */
  async finishReading() {
    const refusalsBefore = this.#refusals;
    let awaited;
    while (awaited !== this.#reading) {
      awaited = this.#reading; // which is replaced if more files come meanwhile
      await awaited;
    }
    return this.#refusals === refusalsBefore;
  }

  /** Takes copies, since the pages can be changed here and another turn may hold the originals. */
  restore(attachments) {
    for (const each of attachments) if (!this.#entries.has(each.id)) this.#add({ ...each });
  }

  remove(attachments) {
    for (const { id } of attachments) {
      this.#entries.get(id)?.item.remove();
      this.#entries.delete(id);
    }
  }

  findProblem() {
    for (const { pages } of this.#entries.values()) {
      const problem = pages?.findProblem();
      if (problem) return problem;
    }
    return "";
  }

  async #read(files) {
    this.#list.ariaBusy = "true";
    // If the limits cannot be had, the gateway will still apply them.
    const limits = await getJson("limits").catch(() => null);
    for (const file of files) {
      try {
        this.#add(await readAttachment(file, limits));
      } catch (error) {
        this.#refuse(error.message);
      }
    }
    this.#list.ariaBusy = "false";
  }

  #add(attachment) {
    const item = tile(attachment);
    const remove = () => {
      this.remove([attachment]);
      this.#onRemove();
    };
    const pages = attachment.kind === "document" ? new PagesField(attachment) : null;
    if (pages) item.append(pages.element);
    item.append(
      button("×", remove, { className: "remove", ariaLabel: `Remove ${attachment.name}` }),
    );
    this.#entries.set(attachment.id, { attachment, item, pages });
    this.#list.append(item);
  }

  #refuse(reason) {
    this.#refusals += 1;
    this.#onRefusal(reason);
  }
}
