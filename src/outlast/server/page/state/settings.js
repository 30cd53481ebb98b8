// The settings of a request. Each is kept as it was typed, and an empty one leaves the choice to the model.

import { preferences } from "./preferences.js";

// A browser's own number field would read "0,7" as 7 in some languages.
const DECIMAL = /^-?(\d+[.,]?\d*|[.,]\d+)$/;
const WHOLE = /^-?\d{1,15}$/;

export const NUMBERS = {
  temperature: { label: "Temperature", form: DECIMAL, allows: (n) => n >= 0, hint: "a number from 0, such as 0.7" },
  top_p: { label: "Top-p", form: DECIMAL, allows: (n) => n > 0 && n <= 1, hint: "a number above 0, up to 1" },
  top_k: { label: "Top-k", form: WHOLE, allows: (n) => n >= 0, hint: "a whole number, or 0 for all" },
  repetition_penalty: { label: "Repetition penalty", form: DECIMAL, allows: (n) => n > 0, hint: "a number above 0" },
  max_output_tokens: { label: "Most tokens", form: WHOLE, allows: (n) => n >= 1, hint: "a whole number from 1" },
  seed: { label: "Seed", form: WHOLE, allows: () => true, hint: "a whole number of up to 15 digits" },
};

export function setting(name) {
  return preferences.get(`setting:${name}`) ?? "";
}

export function setSetting(name, typed) {
  preferences.set(`setting:${name}`, typed || undefined);
}

/** Returns a numeric setting's value, or else what is wrong with it. */
export function parse(name) {
  const { label, form, allows, hint } = NUMBERS[name];
  const typed = setting(name).trim();
  if (!typed) return {};
  const value = Number(typed.replace(",", "."));
  return form.test(typed) && allows(value) ? { value } : { complaint: `${label} must be ${hint}.` };
}

/** Returns the settings as fields of a request. */
export function requestFields() {
  const fields = { instructions: setting("system").trim() || undefined };
  if (setting("effort")) fields.reasoning = { effort: setting("effort") };
  for (const name of Object.keys(NUMBERS)) {
    const { value, complaint } = parse(name);
    if (complaint) throw new Error(complaint);
    fields[name] = value;
  }
  return fields;
}
