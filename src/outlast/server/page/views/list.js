// The list of conversations.

import { stop } from "../client/answers.js";
import { byId, element, iconButton, redraw, showDialog } from "../dom.js";
import * as chats from "../state/chats.js";
import { focusInput } from "./composer.js";

const list = byId("list");
const search = byId("search");
let current = "";
let renamed = null; // the conversation whose title is being edited

function periodOf({ changedAt }) {
  const days = Math.ceil((new Date().setHours(0, 0, 0, 0) - changedAt) / 86_400_000);
  return days <= 0 ? "Today" : days === 1 ? "Yesterday" : days <= 7 ? "Last 7 days" : "Earlier";
}

function focusRow(id) {
  list.querySelector(`a[href="#${id}"]`)?.focus();
}

function titleField({ id, title }) {
  const field = element("input", { value: title, ariaLabel: "Title", maxLength: 200 });
  const finish = (newTitle) => {
    if (renamed !== id) return;
    renamed = null;
    const hasFocus = document.activeElement === field;
    if (newTitle) chats.update(id, { title: newTitle });
    requestAnimationFrame(() => {
      drawList();
      if (hasFocus) focusRow(id);
    });
  };
  field.onblur = () => finish(field.value.trim());
  field.onkeydown = ({ key, isComposing }) => {
    if (!isComposing && (key === "Enter" || key === "Escape")) finish(key === "Enter" && field.value.trim());
  };
  return field;
}

function rename(id) {
  renamed = id;
  drawList();
  list.querySelector("input").focus();
  list.querySelector("input").select();
}

async function download({ id, title }) {
  await chats.loadMessages(id);
  const sections = chats.thread(id).map(({ message: { role, model, text, attachments = [] } }) => {
    const heading = `## ${role === "user" ? "You" : (model ?? "Model")}`;
    return [heading, ...attachments.map(({ name }) => `Attached: ${name}`), text].join("\n\n");
  });
  const href = URL.createObjectURL(new Blob([`# ${title}\n\n${sections.join("\n\n")}\n`], { type: "text/markdown" }));
  element("a", { href, download: `${title}.md` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

async function remove({ id, title }) {
  byId("delete-title").textContent = title;
  if (!(await showDialog(byId("delete-dialog")))) return focusRow(id);
  focusInput();
  stop(id);
  await chats.remove(id);
}

function rowOf(conversation, isRunning) {
  const { id, title } = conversation;
  if (id === renamed) return element("div", { className: "row" }, titleField(conversation));
  return element(
    "div",
    { className: isRunning ? "row running" : "row" },
    element("a", { href: `#${id}`, title, dir: "auto", ariaCurrent: id === current ? "page" : null }, title),
    iconButton("edit", "Rename", () => rename(id)),
    iconButton("download", "Save as Markdown", () => download(conversation)),
    iconButton("trash", "Delete", () => remove(conversation)),
  );
}

export function drawList(shown = current) {
  current = shown;
  if (renamed && list.querySelector("input")) return;
  const wanted = search.value.trim().toLowerCase();
  const found = [...chats.conversations.values()].filter(({ title }) => title.toLowerCase().includes(wanted));
  found.sort((one, other) => other.changedAt - one.changedAt);
  const running = chats.runningAnswers().map(({ conversation }) => conversation);
  redraw(
    list,
    [found.map(({ id, title, changedAt }) => [id, title, changedAt]), running, current, renamed, wanted],
    () => {
      if (!found.length)
        return [element("p", {}, wanted ? "No title has that." : "Your conversations are kept in this browser.")];
      return [...Map.groupBy(found, periodOf)].flatMap(([period, some]) => [
        element("h2", {}, period),
        ...some.map((each) => rowOf(each, running.includes(each.id))),
      ]);
    },
  );
}

search.oninput = () => drawList();
