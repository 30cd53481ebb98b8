// The conversation. What a user or a model wrote enters the page only as text nodes.

import { chatModels, streamChat } from "./api.js";
import { plotForever } from "./plots.js";

const byId = (id) => document.getElementById(id);
const turns = byId("turns"), message = byId("message"), attached = byId("attached"), settings = byId("settings");

let history = [];
let answering = null; // the open request's AbortController

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

/** Follows the end of the conversation, unless the reader has scrolled away. */
function keepingEndInView(change) {
  const wasAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  change();
  if (wasAtEnd) turns.scrollTop = turns.scrollHeight;
}

function attach(url) {
  const remove = add(attached, "button", { type: "button", title: "Remove this image", onclick: () => remove.remove() });
  add(remove, "img", { src: url, alt: "Attached image" });
}

function attachFiles(files) {
  for (const file of files) {
    const reader = Object.assign(new FileReader(), { onload: () => attach(reader.result) });
    reader.readAsDataURL(file);
  }
}

function request(question) {
  const system = byId("system").value.trim();
  const sampling = [...new FormData(settings)].filter(([, value]) => value !== "");
  return {
    model: byId("model").value,
    messages: [...(system ? [{ role: "system", content: system }] : []), ...history, question],
    ...Object.fromEntries(sampling.map(([name, value]) => [name, Number(value)])),
  };
}

class Answer {
  constructor() {
    const article = add(turns, "article", { className: "assistant" });
    this.details = add(article, "details", { hidden: true, open: true });
    add(this.details, "summary", { textContent: "Reasoning" });
    this.reasoning = add(this.details, "p", { dir: "auto" }).appendChild(new Text());
    this.content = add(article, "p", { className: "content", dir: "auto" }).appendChild(new Text());
    this.note = add(article, "small", { textContent: "Waiting for the first token" });
    this.startedAt = performance.now();
  }

  take({ choices: [choice], usage }) {
    const { reasoning, content } = choice?.delta ?? {};
    if (reasoning || content) {
      this.firstAt ??= performance.now();
      this.note.textContent = "";
      this.reasoning.appendData(reasoning ?? "");
      this.content.appendData(content ?? "");
      this.details.hidden = !this.reasoning.length;
    }
    this.wasCut ||= choice?.finish_reason === "length";
    if (usage) this.note.textContent = this.summary(usage.completion_tokens);
  }

  summary(tokens) {
    const now = performance.now(), firstAt = this.firstAt ?? now;
    const parts = [`${tokens} tokens`, `first after ${((firstAt - this.startedAt) / 1000).toFixed(2)} s`];
    if (tokens > 1 && now > firstAt) parts.push(`${((1000 * (tokens - 1)) / (now - firstAt)).toFixed(0)} tokens/s`);
    return [...parts, ...(this.wasCut ? ["cut off at the token limit"] : [])].join(" · ");
  }
}

function setAnswering(controller) {
  answering = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}

async function send() {
  const text = message.value, urls = [...attached.querySelectorAll("img")].map((image) => image.src);
  if (answering || !(text.trim() || urls.length) || !settings.reportValidity()) return;
  const images = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  const question = { role: "user", content: urls.length ? [...images, { type: "text", text }] : text };
  const article = add(turns, "article", { className: "user" }), conversation = history;
  for (const src of urls) add(article, "img", { src, alt: "Your image" });
  add(article, "p", { textContent: text, dir: "auto" });
  const answer = new Answer();
  message.value = "";
  attached.replaceChildren();
  turns.scrollTop = turns.scrollHeight;
  setAnswering(new AbortController());
  try {
    if (!byId("model").length) await listModels();
    for await (const chunk of streamChat(request(question), answering.signal)) keepingEndInView(() => answer.take(chunk));
  } catch (error) {
    const wasStopped = answering.signal.aborted;
    Object.assign(answer.note, wasStopped ? { textContent: "Stopped" } : { textContent: error.message, className: "bad" });
    if (!answer.content.length) {
      // Left in the history, a refused question would fail every later one too.
      if (!wasStopped && !message.value) (message.value = text), urls.forEach(attach);
      return;
    }
  } finally {
    setAnswering(null);
  }
  conversation.push(question, { role: "assistant", content: answer.content.data });
}

async function listModels() {
  const models = (await chatModels()).sort((one, other) => Boolean(one.error) - Boolean(other.error));
  byId("model").replaceChildren(...models.map(({ id, error }) => new Option(error ? `${id} (failed)` : id, id)));
}

byId("composer").onsubmit = (event) => (event.preventDefault(), send());
byId("stop").onclick = () => answering?.abort();
byId("attach").onclick = () => byId("images").click();
byId("images").onchange = ({ target }) => (attachFiles(target.files), (target.value = ""));
byId("clear").onclick = () => {
  answering?.abort();
  history = [];
  turns.replaceChildren();
  message.focus();
};
message.onpaste = (event) => attachFiles([...event.clipboardData.files].filter(({ type }) => type.startsWith("image/")));
message.onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) event.preventDefault(), send();
};

plotForever();
listModels().catch((error) => add(turns, "p", { className: "bad", textContent: error.message }));
