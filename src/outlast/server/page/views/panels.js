// The two side panels. On a narrow screen they lie over the conversation, and start closed.

import { byId } from "../dom.js";
import { preferences } from "../state/preferences.js";

// The widths are those of layout.css.
const WIDE = { chats: matchMedia("(min-width: 50rem)"), controls: matchMedia("(min-width: 70rem)") };
const covering = () => Object.keys(WIDE).filter((name) => !WIDE[name].matches && !byId(name).hidden);

export function showPanel(name, isShown) {
  byId(name).hidden = !isShown;
  byId(`toggle-${name}`).ariaExpanded = isShown;
  byId("backdrop").hidden = !covering().length;
}

export function uncover() {
  for (const name of covering()) showPanel(name, false);
}

for (const [name, wide] of Object.entries(WIDE)) {
  wide.onchange = () => showPanel(name, wide.matches && (preferences.get(`panel:${name}`) ?? true));
  wide.onchange();
  byId(`toggle-${name}`).onclick = () => {
    showPanel(name, byId(name).hidden);
    if (wide.matches) preferences.set(`panel:${name}`, !byId(name).hidden);
  };
}
byId("backdrop").onclick = uncover;
document.addEventListener("keydown", ({ key }) => key === "Escape" && uncover());
