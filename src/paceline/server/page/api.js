// Calls the server. Paths are relative, so the page also works under a proxy's prefix.

import { keyHeaders, keyRefusal } from "./key.js";

const READ_TIMEOUT_MS = 4000;

// An error with an explanation for the user.
export class Refusal extends Error {
  constructor(message, { status, code } = {}) {
    super(message);
    Object.assign(this, { status, code });
  }
}

export const explain = (error) => (error instanceof Refusal ? error.message : "The server does not answer.");

async function call(path, options) {
  const refusal = keyRefusal();
  const response = await fetch(path, { ...options, headers: { "Content-Type": "application/json", ...keyHeaders() } });
  if (response.ok) return response;
  // The error of a proxy is not JSON, so it counts as no answer.
  const { message, code } = response.status === 401 ? { message: refusal } : (await response.json()).error;
  throw new Refusal(message, { status: response.status, code });
}

const read = async (path) => (await call(path, { signal: AbortSignal.timeout(READ_TIMEOUT_MS) })).json();

export const readModels = async () => (await read("v1/models")).data;
export const readState = (model) => read(`page/state?${new URLSearchParams({ model })}`);

export async function* streamEvents(path, body, signal) {
  const response = await call(path, { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (buffer + part.value).split("\n\n");
    buffer = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith(":")) continue; // a keep-alive
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Refusal(event.error.message);
      yield event;
    }
  }
  throw new Refusal("The connection ended before the answer did.");
}
