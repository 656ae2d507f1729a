// Follows what changes on the gateway: its workers, and the stage of a running request.

import { getJson } from "./gateway.js";

const STATUS_MS = 1000;
const STAGE_MS = 250;

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export async function pollStatus({ onStatus, onFailure }) {
  while (true) {
    // The gateway asks every worker each time, which a forgotten tab should not make it do.
    if (!document.hidden) await getJson("status").then(onStatus).catch(onFailure);
    await sleep(STATUS_MS);
  }
}

/** An id that nobody else can guess. `crypto.randomUUID` is missing from pages on plain HTTP. */
export function randomId() {
  return crypto.getRandomValues(new Uint32Array(4)).join("-");
}

/** Reports a request's stage while it runs, or null if the gateway does not know it. */
export async function pollStage(progressId, { onStage, isRunning }) {
  await sleep(STAGE_MS);
  while (isRunning()) {
    const progress = await getJson(`progress/${progressId}`).catch(() => null);
    onStage(progress?.stage ?? null);
    await sleep(STAGE_MS);
  }
}
