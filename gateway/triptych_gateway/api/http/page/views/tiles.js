// Shows an attachment: its name, under a preview if the browser can make one.

import { element } from "../dom.js";

// One for each file, for as long as the tab lasts, since a turn may show it again at any time.
const previewUrls = new WeakMap();

export function tile({ name, kind, content }, note = "") {
  if (!previewUrls.has(content)) previewUrls.set(content, URL.createObjectURL(content));
  const url = previewUrls.get(content);
  const extension = name.match(/\.(\w{1,4})$/)?.[1] ?? "file";
  const badge = element("span", { className: "badge", ariaHidden: "true" }, extension);
  const item = element(
    "li",
    { className: `tile ${kind}` },
    badge,
    element("span", { className: "name", title: name }, name),
    note && element("span", { className: "note" }, note),
  );
  // The badge gives way only to a preview that has loaded, so a broken one never shows.
  if (kind === "image") {
    const image = element("img", { alt: "", src: url, draggable: false });
    image.onload = () => badge.replaceWith(image);
  } else if (kind === "video" || kind === "audio") {
    const player = element(kind, { controls: true, ariaLabel: name, src: url });
    player.onloadedmetadata = () => badge.replaceWith(player);
    player.onerror = () => player.replaceWith(badge);
  }
  return item;
}
