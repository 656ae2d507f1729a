// The attachments that will go with the next question.

import { getJson } from "../api/gateway.js";
import { readAttachment } from "../chat/attachments.js";
import { button, byId, element } from "../dom.js";
import { tile } from "../views/tiles.js";

export class Tray {
  #list = byId("tray");
  #attachmentsByTile = new Map();
  #reading = Promise.resolve();
  #refusals = 0;
  #onRefusal;
  #onRemove;

  constructor({ onRefusal, onRemove }) {
    this.#onRefusal = onRefusal;
    this.#onRemove = onRemove;
  }

  get attachments() {
    return [...this.#attachmentsByTile.values()];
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
    for (const attachment of attachments) this.#add({ ...attachment });
  }

  clear() {
    this.#attachmentsByTile.clear();
    this.#list.replaceChildren();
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
      this.#attachmentsByTile.delete(item);
      item.remove();
      this.#onRemove();
    };
    if (attachment.kind === "document") item.append(pagesField(attachment));
    item.append(
      button("×", remove, { className: "remove", ariaLabel: `Remove ${attachment.name}` }),
    );
    this.#attachmentsByTile.set(item, attachment);
    this.#list.append(item);
  }

  #refuse(reason) {
    this.#refusals += 1;
    this.#onRefusal(reason);
  }
}

function pagesField(attachment) {
  return element("input", {
    className: "pages",
    value: attachment.pages,
    placeholder: "All pages",
    title: "Such as 2-3, or 1,4-6",
    ariaLabel: `Pages of ${attachment.name}`,
    oninput: ({ target }) => (attachment.pages = target.value.trim()),
  });
}
