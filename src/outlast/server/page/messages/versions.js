// Steps through the versions of a message that was edited or answered again.

import { element, iconButton } from "../dom.js";
import * as chats from "../state/chats.js";

export function versionPicker(message, versions) {
  if (versions.length < 2) return null;
  const at = versions.indexOf(message);
  const step = (name, label, other) => {
    const show = () => chats.update(message.conversation, { shown: other.id });
    return Object.assign(iconButton(name, label, show), { disabled: !other });
  };
  return element(
    "span",
    { className: "versions" },
    step("left", "Earlier version", versions[at - 1]),
    `${at + 1}/${versions.length}`,
    step("right", "Later version", versions[at + 1]),
  );
}
