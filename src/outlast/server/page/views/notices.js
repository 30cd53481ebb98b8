// Messages that stay in view, just above the input, for as long as their cause lasts.

import { button, byId, element, iconButton, redraw } from "../dom.js";
import { on } from "../state/events.js";

const notices = new Map();

/** Shows a notice in place of the last one on its topic. Without text, it removes that one. */
export function notify(topic, text, { action, isDismissible } = {}) {
  if (text) notices.set(topic, { text, action, isDismissible });
  else notices.delete(topic);
  redraw(byId("notices"), [...notices], () => [...notices].map(noticeOf));
}

function noticeOf([topic, { text, action, isDismissible }]) {
  return element(
    "div",
    { className: "notice" },
    element("span", {}, text),
    action && button(action.label, action.perform),
    isDismissible && iconButton("close", "Dismiss", () => notify(topic)),
  );
}

function causeOf({ name, message }) {
  if (name === "QuotaExceededError") return "the browser's storage is full. Delete some conversations to make room";
  if (name === "VersionError") return "a later Outlast has stored its own here, which are left as they are";
  return `the browser refuses to store them (${message.replace(/\.$/, "")})`;
}

on("storage", ({ kept, error }) => notify(kept, error && `${kept} are not being saved: ${causeOf(error)}.`));
