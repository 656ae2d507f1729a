// Says what went wrong with a call, and what to do about it.

import { GatewayError } from "../api/gateway.js";
import { list, megabytes, sentence } from "../format.js";

const SEND_LESS = "Attach smaller files, or start a new chat to leave the earlier ones behind.";
const ADVICE_BY_CODE = {
  context_length_exceeded: "Send less, or start a new chat.",
  invalid_argument: "Change the question, its files or the options, and ask again.",
  resource_exhausted: "The gateway is busy. Try again in a moment.",
  unavailable: "Check the workers, and try again when each stage has a healthy one.",
};
const USUAL_ADVICE = "Try again. If it keeps failing, read the gateway's log.";
// The gateway names a file by its place among all of the conversation's files.
const NUMBERED_FILE = /^(?:encoder \S+: )?(?:image|document|video|audio) (\d+)(?=[:,])/;
const BYTE_LIMIT = /limit of (\d+)(?: bytes)?(?= \(--max-[a-z]+-bytes\))/;
// The gateway writes for programmers.
const PLAIN_WORDS = [
  [/it is not an image in one of .*/, "it is damaged, or is no picture, PDF, video or audio"],
  [/`pages` asks for page (\d+), but/, "there is no page $1, as"],
  [/choose fewer with `pages`/, "choose fewer under its name"],
  [/`/g, ""],
];

/** The file that the gateway refused, if it named one. */
export function blamedFile(error, attachments) {
  const [, position] = error.message.match(NUMBERED_FILE) ?? [];
  return error.isLasting ? attachments[position - 1] : null;
}

/** `attachments` are all those that the request held, in order. */
export function explain(error, attachments = []) {
  if (!(error instanceof GatewayError)) return `The page failed (${error}). Reload it.`;
  if (error.needsKey) return "The gateway needs its API key. Enter it at the top of the page.";
  if (error.status === 413) return explainTooLarge(error, attachments);
  switch (error.kind) {
    case "network":
      return "The gateway cannot be reached. Check the network and that it is running.";
    case "stream":
      return "The connection broke before the answer ended. Try again.";
    case "proxy":
      return (
        `A proxy answered in the gateway's place, with HTTP ${error.status}. ` +
        (error.status >= 500
          ? "The gateway may be down, restarting or too slow for it. Try again in a moment."
          : "Sign in to the proxy again, or check where it sends requests.")
      );
    default: {
      const advice = ADVICE_BY_CODE[error.code] ?? USUAL_ADVICE;
      return `${nameTheFile(error.message, attachments)} ${advice}`;
    }
  }
}

function explainTooLarge(error, attachments) {
  const [, limit] = error.message.match(BYTE_LIMIT) ?? [];
  const refusal = limit
    ? `The request is over the gateway's limit of ${megabytes(limit)} (--max-request-bytes).`
    : "The request is too large for a proxy in front of the gateway.";
  if (!attachments.length) return `${refusal} Send less, or start a new chat.`;
  const files = list(attachments.map(withSize));
  return `${refusal} It holds ${files}, and sending makes a file a third larger. ${SEND_LESS}`;
}

/** Puts a file's name in place of its number, and megabytes in place of bytes. */
function nameTheFile(message, attachments) {
  const plain = PLAIN_WORDS.reduce((text, [from, to]) => text.replace(from, to), message);
  const readable = plain.replace(BYTE_LIMIT, (_, bytes) => `limit of ${megabytes(bytes)}`);
  const [numbered, position] = readable.match(NUMBERED_FILE) ?? [];
  const file = attachments[position - 1];
  if (!file) return sentence(readable);
  return `${readable === plain ? file.name : withSize(file)}${readable.slice(numbered.length)}.`;
}

const withSize = ({ name, size }) => `${name} (${megabytes(size)})`;
