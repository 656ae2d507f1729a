// Reads a user's file, and writes it as a part of a message.
//
// An attachment is { id, name, size, kind, content, url, pages }. `content` is a copy of the file,
// which its preview and every request use, so a later change on disk cannot make them differ.

import { dataUrl } from "../api/bodies.js";
import { megabytes } from "../format.js";

const BASE64_GROWTH = 4 / 3;
const PDF_OR_TIFF = /^(%PDF-|II[*+]\0|MM\0[*+])/;
const SAFETENSORS = /^.{4}\0{4}\{/s;
// For files to which the system gives no media type. A test keeps these equal to the commands'.
const VIDEO_NAME = /\.(mp4|m4v|mov|webm|mkv|avi|ts|mts|m2ts|mpg|mpeg|vob|3gp)$/i;
const AUDIO_NAME = /\.(wav|mp3|flac|opus|ogg|oga|m4a|weba|mka|aac|aif|aiff|amr)$/i;

/** Throws an error that tells the user why, if the file cannot be sent. `limits` may be null. */
export async function readAttachment(file, limits) {
  const { name, size } = file;
  const unreadable = () => {
    throw new Error(`${name} could not be read. If it is a folder, attach the files inside it.`);
  };
  const firstBytes = await file.slice(0, 16).arrayBuffer().catch(unreadable);
  if (!size) throw new Error(`${name} is empty.`);
  const beginning = String.fromCharCode(...new Uint8Array(firstBytes));
  const kind = kindOf(file, beginning);
  if (limits) checkSize(file, SAFETENSORS.test(beginning) ? "embeddings" : kind, limits);
  const content = await new Response(file.stream()).blob().catch(unreadable);
  return { id: Symbol(), name, size, kind, content, url: await dataUrl(content), pages: "" };
}

export function contentPart({ name, kind, url, pages }, detail) {
  switch (kind) {
    case "document": // never in low detail, in which a page's text cannot be read
      return {
        type: "file",
        file: { file_data: url, filename: name, detail: "high", ...(pages && { pages }) },
      };
    case "video":
      return { type: "video_url", video_url: { url } };
    case "audio":
      return { type: "audio_url", audio_url: { url } };
    default:
      return { type: "image_url", image_url: { url, detail } };
  }
}

/** Anything unknown goes as an image, since the gateway reads more formats than a browser knows. */
function kindOf({ type, name }, beginning) {
  if (type === "application/pdf" || PDF_OR_TIFF.test(beginning)) return "document";
  if (type.startsWith("audio/") || AUDIO_NAME.test(name)) return "audio";
  if (type.startsWith("video/") || VIDEO_NAME.test(name)) return "video";
  return "image";
}

/** A kind of file that has no limit of its own must still fit in a request. */
function checkSize({ name, size }, kind, limits) {
  const ownLimit = limits[`max_${kind}_bytes`] ?? Infinity;
  const fitsInRequest = limits.max_request_bytes / BASE64_GROWTH;
  const limit = Math.min(ownLimit, fitsInRequest);
  const flag = limit === ownLimit ? `--max-${kind}-bytes` : "--max-request-bytes";
  if (size > limit) {
    throw new Error(
      `${name} is ${megabytes(size)}, and the gateway takes at most ${megabytes(limit)}. ` +
        `Attach a smaller file, or raise ${flag}.`,
    );
  }
}
