// Asks for the API key.

import { apiKey, setApiKey } from "../client/api.js";
import { discardLeftovers } from "../client/leftovers.js";
import { needsKey, refreshModels } from "../client/models.js";
import { byId, showDialog } from "../dom.js";
import { on } from "../state/events.js";
import { notify } from "./notices.js";

const dialog = byId("key-dialog");
let isAsking = false; // outlasts `dialog.open`, since the event that says how it was closed comes later
let wasDeclined = false; // then only the user opens the dialog again

export async function askForKey() {
  if (isAsking) return;
  isAsking = true;
  byId("key-reason").textContent = apiKey()
    ? "The server refused that key. Try another."
    : "This server needs its API key.";
  wasDeclined = !(await showDialog(dialog));
  isAsking = false;
  const key = byId("key").value.trim();
  byId("key").value = "";
  if (wasDeclined) return;
  setApiKey(key, byId("remember-key").checked);
  await refreshModels().then(discardLeftovers, () => {}); // the listener below hears of a refusal
}

byId("key-cancel").onclick = () => dialog.close();
byId("forget-key").onclick = () => {
  setApiKey();
  refreshModels().catch(() => {});
};

on("models", () => {
  notify("key", needsKey && "This server needs its API key.", {
    action: { label: "Enter the key", perform: askForKey },
  });
  byId("forget-key").hidden = !apiKey();
  if (needsKey && !wasDeclined) askForKey();
});
