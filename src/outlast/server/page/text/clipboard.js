// Copying. It uses the copy event, since navigator.clipboard is missing over plain HTTP.

import { element, iconButton, setIcon } from "../dom.js";

const CONFIRMATION_MS = 1500;

function copy(text) {
  const focused = document.activeElement;
  const field = element("textarea", { className: "unseen", value: text, readOnly: true }); // Safari needs a selection
  field.oncopy = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.body.append(field);
  field.select();
  const hasCopied = document.execCommand("copy");
  field.remove();
  focused.focus({ preventScroll: true });
  return hasCopied;
}

/** `textOf` is given the button. */
export function copyButton(label, textOf) {
  const button = iconButton("copy", label, () => {
    if (copy(textOf(button))) setIcon(button, "check", "Copied");
    else setIcon(button, "close", "The browser refused to copy");
    setTimeout(() => setIcon(button, "copy", label), CONFIRMATION_MS);
  });
  return button;
}
