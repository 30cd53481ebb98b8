// The server's models that can chat, and the choice among them.

import { emit } from "../state/events.js";
import { preferences } from "../state/preferences.js";
import { listModels } from "./api.js";

export let models = [];
export let needsKey = false;
let preferred = preferences.get("model"); // read once, so that each tab keeps its own choice

/** Only a server with several models lists `tasks`, and they are empty for a model that could not be read. */
function mayChat({ tasks }) {
  return !tasks?.length || tasks.includes("generate");
}

export async function refreshModels() {
  try {
    models = (await listModels()).filter(mayChat).sort((one, other) => Boolean(one.error) - Boolean(other.error));
    needsKey = false;
  } catch (error) {
    needsKey = error.status === 401;
    throw error;
  } finally {
    emit("models");
  }
}

/** Returns the model that the user chose, or the first if the server no longer has it. */
export function chosenModel() {
  return models.find(({ id }) => id === preferred) ?? models[0];
}

export function chooseModel(id) {
  preferences.set("model", (preferred = id));
  emit("models");
}

export function takesImages(model) {
  return model.input_modalities.includes("image");
}
