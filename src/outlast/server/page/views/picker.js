// The choice of a model.

import { chooseModel, chosenModel, models } from "../client/models.js";
import { byId, redraw } from "../dom.js";
import { on } from "../state/events.js";
import { notify } from "./notices.js";

const STATES = { loading: " (loading)", unloading: " (not loaded)", unloaded: " (not loaded)", failed: " (failed)" };
const picker = byId("model");

picker.onchange = () => chooseModel(picker.value);

on("models", () => {
  const options = models.map(({ id, status }) => [id + (STATES[status] ?? ""), id]);
  redraw(picker, options, () => options.map(([label, id]) => new Option(label, id)));
  picker.value = chosenModel()?.id;
  picker.hidden = !models.length;
  notify("model", chosenModel()?.error);
});
