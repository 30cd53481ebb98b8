// The form of settings.

import { byId, element } from "../dom.js";
import { NUMBERS, parse, setSetting, setting } from "../state/settings.js";
import { showPanel } from "./panels.js";

const form = byId("settings");

function draw() {
  for (const field of form.querySelectorAll("[name]")) {
    if (field.value !== setting(field.name)) field.value = setting(field.name);
    if (!(field.name in NUMBERS)) continue;
    const { complaint = "" } = parse(field.name);
    field.ariaInvalid = Boolean(complaint);
    field.nextElementSibling.textContent = complaint;
  }
  document.documentElement.dataset.theme = setting("theme");
}

/** Returns whether the settings can be sent. If not, it leads the user to the one at fault. */
export function checkSettings() {
  const wrong = Object.keys(NUMBERS).find((name) => parse(name).complaint);
  if (!wrong) return true;
  showPanel("controls", true);
  form.elements[wrong].focus();
  return false;
}

for (const [name, { label }] of Object.entries(NUMBERS)) {
  const field = element("input", { name, inputMode: "decimal", autocomplete: "off", placeholder: "default" });
  byId("numbers").append(element("label", {}, label, field, element("small", { className: "bad" })));
}
form.oninput = ({ target }) => {
  setSetting(target.name, target.value);
  draw();
};
window.addEventListener("storage", draw); // another tab has changed one
draw();
