// Calls the gateway, and turns every way in which a call can fail into a GatewayError.

const TIMEOUT_MS = 10_000;

let apiKey = "";

/** A failed call. `kind` says who failed: "gateway", "proxy", "network" or "stream". */
export class GatewayError extends Error {
  constructor(kind, { status = null, message = "", code = null, request_id: requestId = null } = {}) {
    super(message);
    Object.assign(this, { kind, status, code, requestId });
  }

  get needsKey() {
    return this.code === "unauthenticated";
  }

  /** Whether the same request would only be refused again. */
  get isLasting() {
    return this.code === "invalid_argument" || this.code === "context_length_exceeded";
  }
}

/** Keeps the key for later calls, once the gateway has taken it. */
export async function useKey(key) {
  // A header cannot hold other characters, and fetch's refusal would look like a network's.
  if (/[^\x20-\xff]/.test(key)) throw new GatewayError("gateway", { code: "unauthenticated" });
  await getJson("v1/models", key);
  apiKey = key;
}

export async function getJson(path, key = apiKey) {
  const response = await call(path, key, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  return response.json().catch(() => {
    throw new GatewayError("proxy", { status: response.status });
  });
}

export async function countPages(document) {
  const response = await call("pages", apiKey, { method: "POST", body: document });
  return (await response.json()).pages;
}

/** Returns the stream of bytes that holds the response's server-sent events. */
export async function postForEvents(path, body, signal) {
  const headers = { "content-type": "application/json" };
  const response = await call(path, apiKey, { method: "POST", headers, body, signal });
  if (!response.headers.get("content-type")?.startsWith("text/event-stream")) {
    throw new GatewayError("proxy", { status: response.status }); // such as its sign-in page
  }
  return response.body;
}

async function call(path, key, options) {
  const headers = {
    ...options.headers,
    "x-triptych-page": "1", // behind a proxy, nothing else may show that this is our own origin
    ...(key && { "x-api-key": key }), // a proxy may need Authorization for a password of its own
  };
  const keyAtStart = apiKey;
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new GatewayError("network");
  });
  if (response.ok) return response;
  const { status } = response;
  // The right key came while this call was on its way, so the user must not be asked again.
  if (status === 401 && apiKey !== keyAtStart) return call(path, apiKey, options);
  const error = (await response.json().catch(() => null))?.error;
  if (typeof error?.message !== "string") throw new GatewayError("proxy", { status });
  throw new GatewayError("gateway", { ...error, status });
}
