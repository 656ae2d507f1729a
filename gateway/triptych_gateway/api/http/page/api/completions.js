// Reads a streamed chat completion.

import { jsonBody } from "./bodies.js";
import { GatewayError, postForEvents } from "./gateway.js";

/** Yields each chunk. It throws unless the stream reaches its proper end. */
export async function* streamCompletion(request, signal) {
  const body = { ...request, stream: true, stream_options: { include_usage: true } };
  const stream = await postForEvents("v1/chat/completions", jsonBody(body), signal);
  for await (const data of eventData(stream)) {
    if (data === "[DONE]") return;
    const chunk = parse(data);
    if (chunk.error) throw new GatewayError("gateway", chunk.error);
    yield chunk;
  }
}

/** Yields each event's data, which the gateway writes on one line. A keep-alive is a comment. */
async function* eventData(stream) {
  const reader = stream.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new GatewayError("stream");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data:")) yield line.slice("data:".length).trim();
    }
  }
}

function parse(data) {
  try {
    return JSON.parse(data);
  } catch {
    throw new GatewayError("stream");
  }
}
