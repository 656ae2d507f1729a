// Connects the page's parts: the conversation, the composer that adds to it, and the views.

import { pollStatus } from "./api/polling.js";
import { Conversation } from "./chat/conversation.js";
import { Composer } from "./composer/composer.js";
import { byId } from "./dom.js";
import { KeyForm } from "./views/key-form.js";
import { Transcript } from "./views/transcript.js";
import { WorkersPanel } from "./views/workers.js";

const conversation = new Conversation();
const composer = new Composer(conversation);

new Transcript(conversation, {
  retry: (turn) => composer.retry(turn),
  edit: (turn) => composer.edit(turn),
  sendResults: (results) => composer.sendResults(results),
});

byId("new-chat").addEventListener("click", () => {
  conversation.clear();
  composer.startAfresh();
});

const workers = new WorkersPanel();
const keyForm = new KeyForm(() => composer.focus());
pollStatus({
  onStatus(status) {
    workers.show(status);
    composer.offerModels(status);
  },
  onFailure(error) {
    workers.showUnknown(error);
    if (error.needsKey) keyForm.ask();
  },
});
