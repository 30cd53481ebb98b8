// A message of the user's, which can be edited.

import { answer, ask } from "../client/answers.js";
import { button, element, fitHeight, iconButton, isSendKey, redraw } from "../dom.js";
import { copyButton } from "../text/clipboard.js";
import { chipOf } from "./attachment.js";
import { versionPicker } from "./versions.js";

export class QuestionView {
  /** `act` runs an action that starts an answer, if one can be started now. */
  constructor(message, act) {
    Object.assign(this, { message, act });
    this.body = element("div", { className: "body" });
    this.footer = element("footer");
    this.element = element("article", { className: "user", ariaLabel: "Question" }, this.body, this.footer);
    this.showText();
  }

  showText() {
    const { text, attachments } = this.message;
    const chips = element("div", { className: "chips" }, ...attachments.map((each) => chipOf(each)));
    this.element.classList.remove("editing");
    this.body.replaceChildren(chips, element("p", { dir: "auto", hidden: !text }, text));
  }

  edit() {
    const { conversation, parent, text } = this.message;
    const kept = new Set(this.message.attachments);
    const field = element("textarea", {
      value: text,
      dir: "auto",
      ariaLabel: "Edited message",
      oninput: () => fitHeight(field),
    });
    const chips = [...kept].map((each) => chipOf(each, () => kept.delete(each)));
    const send = () => {
      if (field.value.trim() || kept.size) this.act(() => ask(conversation, parent, field.value, [...kept]));
    };
    const cancel = () => {
      this.showText();
      this.footer.lastChild.focus();
    };
    field.onkeydown = (event) => {
      if (event.key === "Escape" && !event.isComposing) cancel();
      if (!isSendKey(event)) return;
      event.preventDefault();
      send();
    };
    const buttons = element("div", { className: "buttons" }, button("Cancel", cancel), button("Send", send, "primary"));
    this.element.classList.add("editing");
    this.body.replaceChildren(element("div", { className: "chips" }, ...chips), field, buttons);
    fitHeight(field);
    field.focus();
  }

  draw({ versions, isLast, isBusy }) {
    const { message } = this;
    redraw(this.footer, [versions.length, isLast, isBusy], () => [
      isLast && !isBusy && button("Get an answer", () => this.act(() => answer(message))),
      !isBusy && versionPicker(message, versions),
      copyButton("Copy", () => message.text),
      !isBusy && iconButton("edit", "Edit", () => this.edit()),
    ]);
  }
}
