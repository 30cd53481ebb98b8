// The server's routes. Every URL is relative, so the page also works behind a proxy's path.

import { preferences, tabPreferences } from "../state/preferences.js";

const SILENCE_MS = 15_000; // a stream has a keep-alive each second, so after this its connection is dead

export const CAUGHT_UP = Symbol("caught up");

/** The server's own refusal. */
class ServerError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** The request or its answer got lost, or a proxy answered in the server's place. */
export class Unreachable extends Error {
  constructor(detail = "") {
    super(`The server does not answer${detail}.`);
  }
}

export function apiKey() {
  return tabPreferences.get("key") ?? preferences.get("key");
}

/** The key ends with this tab, unless it is to be remembered. Without a key, it forgets the old one. */
export function setApiKey(key, isRemembered) {
  tabPreferences.set("key", isRemembered ? undefined : key);
  preferences.set("key", isRemembered ? key : undefined);
}

function unreachable() {
  throw new Unreachable();
}

async function call(method, path, { body, signal } = {}) {
  const headers = {
    "Content-Type": "application/json",
    "X-Outlast-Page": "1", // tells this page from another site's, behind a proxy that hides the server's name
  };
  // A header has one character for each byte of UTF-8.
  if (apiKey()) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(apiKey()))}`;
  const wellFormed = (_, value) => (typeof value === "string" ? value.toWellFormed() : value);
  const options = { method, headers, signal, body: JSON.stringify(body, wellFormed), cache: "no-store" };
  const response = await fetch(path, options).catch(unreachable);
  if (response.ok) return response;
  if (response.status === 401) throw new ServerError(401, "This server needs its API key.");
  if (response.status === 413) throw new ServerError(413, "The request is larger than the limit of a proxy.");
  const message = (await response.json().catch(() => null))?.error?.message;
  throw message ? new ServerError(response.status, message) : new Unreachable(` (status ${response.status})`);
}

async function json(method, path, options) {
  return (await call(method, path, options)).json().catch(unreachable);
}

/** Yields the events of a stream until the connection ends, and CAUGHT_UP after all that have arrived. */
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  try {
    for (let unfinished = ""; ;) {
      const watchdog = setTimeout(() => reader.cancel(), SILENCE_MS);
      const { done, value } = await reader
        .read()
        .catch(unreachable)
        .finally(() => clearTimeout(watchdog));
      if (done) return;
      const lines = value.split("\n");
      lines[0] = unfinished + lines[0];
      unfinished = lines.pop();
      for (const line of lines.filter((each) => each.startsWith("data: "))) {
        const event = JSON.parse(line.slice("data: ".length));
        if (event.type === "error") throw new ServerError(event.error.code, event.error.message);
        yield event;
      }
      if (!unfinished) yield CAUGHT_UP;
    }
  } finally {
    reader.cancel().catch(() => {}); // which rejects if the connection broke
  }
}

export async function listModels() {
  return (await json("GET", "v1/models")).data;
}

/** Starts a response that runs whether or not anybody reads it, and returns its id. */
export async function startResponse(request) {
  return (await json("POST", "v1/responses", { body: { ...request, background: true } })).id;
}

/** Returns the events beyond a sequence number, once it is connected. */
export async function followResponse(id, after, signal) {
  return events(await call("GET", `v1/responses/${id}?stream=true&starting_after=${after}`, { signal }));
}

/** Returns the events of a response that is not stored, and so ends with its connection. */
export async function streamResponse(request, signal) {
  return events(await call("POST", "v1/responses", { body: { ...request, stream: true, store: false }, signal }));
}

/** Also stops it. */
export async function deleteResponse(id) {
  await call("DELETE", `v1/responses/${id}`);
}

/** Returns the metrics, each summed over its labels, and the names of the models. Of KV caches, the fullest counts. */
export async function metrics(signal) {
  const text = await (await call("GET", "metrics?from=page", { signal })).text(); // which the access log leaves out
  const sums = {};
  for (const [, name, value] of text.matchAll(/^([\w:]+)\{.*\} (\S+)$/gm)) {
    const before = sums[name] ?? 0;
    sums[name] = name.endsWith("_perc") ? Math.max(before, Number(value)) : before + Number(value);
  }
  return { sums, modelNames: [...new Set(text.match(/model_name="[^"]*"/g))] };
}
