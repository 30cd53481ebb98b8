// An attachment, as a thumbnail or a file's name.

import { element, icon, iconButton } from "../dom.js";

/** With `onRemove`, it has a button that removes it. */
export function chipOf({ name, url }, onRemove) {
  const content = url ? [element("img", { src: url, alt: name })] : [icon("file"), element("span", {}, name)];
  const chip = element("div", { className: "chip", title: name }, ...content);
  const remove = () => {
    chip.remove();
    onRemove();
  };
  if (onRemove) chip.append(iconButton("close", `Remove ${name}`, remove));
  return chip;
}
