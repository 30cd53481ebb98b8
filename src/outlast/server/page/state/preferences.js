// Small values in the browser's Web Storage: settings, the text of drafts and the API key.

import { emit } from "./events.js";

const PREFIX = `outlast:1:${location.pathname}:`; // with the format. Servers behind one proxy differ in their paths.

class Preferences {
  #unsaved = new Map();

  /** `area` is a name, because a browser that refuses storage throws on the very access. */
  constructor(area) {
    this.area = area;
  }

  get(name) {
    if (this.#unsaved.has(name)) return this.#unsaved.get(name);
    try {
      return JSON.parse(window[this.area].getItem(PREFIX + name)) ?? undefined;
    } catch {
      return undefined;
    }
  }

  /** Without a value, it removes the entry. */
  set(name, value) {
    try {
      if (value === undefined) window[this.area].removeItem(PREFIX + name);
      else window[this.area].setItem(PREFIX + name, JSON.stringify(value));
      this.#unsaved.delete(name);
    } catch (error) {
      this.#unsaved.set(name, value);
      emit("storage", { kept: "Settings and drafts", error });
      return;
    }
    if (!this.#unsaved.size) emit("storage", { kept: "Settings and drafts" });
  }
}

export const preferences = new Preferences("localStorage");
export const tabPreferences = new Preferences("sessionStorage");
