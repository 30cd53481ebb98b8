// Makes elements. A string given here becomes a text node, and never markup.

const drawn = new WeakMap(); // the state that each element was last drawn for

export function byId(id) {
  return document.getElementById(id);
}

/** Children that are false, null or empty are left out. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export function button(label, onclick, className = "") {
  return element("button", { type: "button", onclick, className }, label);
}

/** `name` is a symbol of index.html. */
export function icon(name) {
  const svg = byId("icon").content.firstElementChild.cloneNode(true);
  svg.firstElementChild.setAttribute("href", `#icon-${name}`);
  return svg;
}

export function setIcon(target, name, label) {
  Object.assign(target, { title: label, ariaLabel: label }).replaceChildren(icon(name));
  return target;
}

export function iconButton(name, label, onclick) {
  return setIcon(button("", onclick, "icon"), name, label);
}

/** Rebuilds an element's children only if `state` has changed, so that a click or the focus is not lost to a redraw. */
export function redraw(target, state, build) {
  const key = JSON.stringify(state);
  if (drawn.get(target) === key) return;
  drawn.set(target, key);
  target.replaceChildren(...build().filter(Boolean));
}

/** Shows a modal dialog, and returns the value of the button that closed it. Escape gives an empty one. */
export function showDialog(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true }));
}

/** Whether a key press means "send". On a touch screen Enter starts a line, and in an input method it picks a word. */
export function isSendKey({ key, shiftKey, isComposing, keyCode }) {
  return key === "Enter" && !shiftKey && !isComposing && keyCode !== 229 && !isTouchScreen();
}

export function isTouchScreen() {
  return matchMedia("(pointer: coarse)").matches;
}

export function fitHeight(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight + textarea.offsetHeight - textarea.clientHeight}px`;
}
