// Writes a request that holds large files, without ever making one string of them.
// A string of tens of megabytes would freeze the page each time that it was copied.

import { randomId } from "./polling.js";

const SLICE_BYTES = 3 * 2 ** 18; // a multiple of three, so that the slices' base64 can be joined

/** The blob's content as a data URL, in a blob. */
export async function dataUrl(blob) {
  const pieces = ["data:;base64,"];
  for (let start = 0; start < blob.size; start += SLICE_BYTES) {
    pieces.push(new Blob([await base64(blob.slice(start, start + SLICE_BYTES))]));
  }
  return new Blob(pieces);
}

/** JSON in which each blob stands for a string. Its text must need no escapes. */
export function jsonBody(value) {
  const blobs = [];
  const mark = randomId(); // which no question can hold
  const json = JSON.stringify(value, (_, each) => {
    if (!(each instanceof Blob)) return each;
    blobs.push(each);
    return mark;
  });
  return new Blob(json.split(mark).flatMap((text, index) => [text, blobs[index] ?? ""]));
}

function base64(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.slice(reader.result.indexOf(",") + 1));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}
