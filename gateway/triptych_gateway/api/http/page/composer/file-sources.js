// The three ways in which files come: picked, pasted or dropped.

import { byId } from "../dom.js";

/** Calls `receive(files, folderNames)` each time that some come. */
export function onFiles(receive) {
  const picker = byId("files");
  byId("attach").addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => {
    receive([...picker.files], []);
    picker.value = ""; // or picking the same file again would be no change
  });

  // Any text that comes with them is pasted as usual. In another field, only that is meant.
  document.addEventListener("paste", ({ clipboardData, target }) => {
    const isOtherField = target.matches?.("input, textarea:not(#question)");
    if (hasFiles(clipboardData) && !isOtherField) receive(...filesAndFolders(clipboardData));
  });

  const highlight = (isOn) => document.body.classList.toggle("dropping", isOn);
  document.addEventListener("dragover", (event) => {
    if (!hasFiles(event.dataTransfer)) return;
    event.preventDefault();
    highlight(true);
  });
  document.addEventListener("dragleave", () => highlight(false));
  document.addEventListener("drop", (event) => {
    if (!hasFiles(event.dataTransfer)) return;
    event.preventDefault();
    highlight(false);
    receive(...filesAndFolders(event.dataTransfer));
  });
}

const hasFiles = (transfer) => transfer.types.includes("Files");

function filesAndFolders(transfer) {
  const files = [];
  const folderNames = [];
  for (const item of transfer.items) {
    const file = item.getAsFile();
    if (!file) continue;
    if (item.webkitGetAsEntry()?.isDirectory) folderNames.push(file.name);
    else files.push(file);
  }
  return [files, folderNames];
}
