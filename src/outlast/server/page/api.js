// Talks to the server. Every URL is relative, so the page also works behind a proxy's path.

const dialog = document.getElementById("key-dialog");
const keyField = document.getElementById("key");

/** Asks for the API key. It is kept only in the input field, so a reload asks again. */
async function askForKey() {
  const reason = keyField.value ? "The server refused that key. Try another." : "This server needs its API key.";
  document.getElementById("key-reason").textContent = reason;
  keyField.value = dialog.returnValue = "";
  dialog.showModal();
  await new Promise((closed) => dialog.addEventListener("close", closed, { once: true }));
  if (!keyField.value) throw new Error("This server needs its API key.");
}

/** Encodes text as UTF-8 with one character per byte, as a header needs. */
function asHeader(text) {
  return String.fromCharCode(...new TextEncoder().encode(text));
}

async function call(path, options = {}) {
  for (;;) {
    const headers = {
      "Content-Type": "application/json",
      Authorization: `Bearer ${asHeader(keyField.value.trim())}`,
      "X-Outlast-Page": "1", // tells this page from another site's, behind a proxy that hides the server's name
    };
    const response = await fetch(path, { ...options, headers });
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
    }
    await askForKey();
  }
}

/** Lists the models that can chat, and those that have failed. Only a server with several has these fields. */
export async function chatModels() {
  const { data } = await (await call("v1/models")).json();
  return data.filter(({ tasks, error }) => error || (tasks?.includes("generate") ?? true));
}

/** Yields the chunks of one answer. */
export async function* streamChat(request, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (unfinished + part.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the answer was complete.");
}

/** Fetches the metrics, each summed over its labels. Of the models' KV caches, the fullest counts. */
export async function metrics(signal) {
  const response = await fetch("metrics", { signal });
  if (!response.ok) throw new Error(`The server answered with status ${response.status}.`);
  const sums = {};
  for (const [, name, value] of (await response.text()).matchAll(/^([\w:]+)\{.*\} (\S+)$/gm)) {
    const before = sums[name] ?? 0;
    sums[name] = name.endsWith("_perc") ? Math.max(before, Number(value)) : before + Number(value);
  }
  return sums;
}
