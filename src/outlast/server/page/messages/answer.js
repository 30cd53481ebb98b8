// A message of the model's: its reasoning, its text, how it ended, and the ways on from there.

import { answer, troubleOf } from "../client/answers.js";
import { models } from "../client/models.js";
import { leavingOutMore, wasRefused } from "../client/prompt.js";
import { button, element, iconButton, redraw } from "../dom.js";
import { pathTo } from "../state/chats.js";
import { copyButton } from "../text/clipboard.js";
import { Prose } from "../text/prose.js";
import { versionPicker } from "./versions.js";

const FAULTS = ["full", "refused", "lost", "failed"];

function progressOf(message) {
  if (troubleOf(message)) return `${troubleOf(message)} Waiting to go on with this answer.`;
  if (message.text || message.reasoning) return "";
  const { status = "loaded" } = models.find(({ id }) => id === message.model) ?? {};
  return message.response || status === "loaded" ? "Waiting for the first token" : "Loading the model";
}

function endingOf({ status, error, text, stats }) {
  return {
    done: text ? "" : "The model gave no answer.",
    stopped: "Stopped.",
    cut: "Cut off at the limit on tokens.",
    full: error ?? `The model's context of ${stats?.context} tokens is full.`,
    refused: error,
    lost: "The server no longer has this answer. With --state-dir, answers outlast a restart.",
    failed: error,
  }[status];
}

function summaryOf({ model, stats = {} }) {
  const { tokens, tokensPerS, firstTokenS, contextUsed, context } = stats;
  const parts = [
    model?.split("/").at(-1),
    tokens && `${tokens} ${tokens === 1 ? "token" : "tokens"}`,
    tokensPerS && `${tokensPerS.toFixed(tokensPerS < 10 ? 1 : 0)} tokens/s`,
    firstTokenS && `first in ${firstTokenS.toFixed(2)} s`,
    context && `context ${Math.ceil((100 * contextUsed) / context)}%`,
  ];
  return element("small", { title: model ?? "" }, parts.filter(Boolean).join(" · "));
}

export class AnswerView {
  #isToggled = false; // the user has opened or closed the reasoning, so it stays that way

  /** `act` runs an action that starts an answer, if one can be started now. */
  constructor(message, act) {
    Object.assign(this, { message, act });
    this.reasoning = new Prose(element("div", { className: "prose reasoning" }));
    this.content = new Prose(element("div", { className: "prose content" }));
    this.summary = element("summary", { onclick: () => (this.#isToggled = true) });
    this.details = element("details", {}, this.summary, this.reasoning.element);
    this.note = element("div", { className: "note", role: "status" });
    this.footer = element("footer");
    this.element = element(
      "article",
      { className: "assistant", ariaLabel: "Answer" },
      this.details,
      this.content.element,
      this.note,
      this.footer,
    );
  }

  again(options) {
    this.act(() => answer(pathTo(this.message).at(-2), { after: this.message, ...options }));
  }

  waysOn() {
    const { status, text, leftOut } = this.message;
    if (status === "full") {
      const makeRoom = () => this.again({ continues: true, makesRoom: true });
      return [
        leavingOutMore(this.message) > leftOut && button("Leave out earlier messages", makeRoom, "primary"),
        button("Start a new chat", () => (location.hash = "")),
      ];
    }
    if (status === "done") return [];
    return [text ? button("Continue", () => this.again({ continues: true })) : button("Try again", () => this.again())];
  }

  draw({ versions, isLast, isBusy }) {
    const { message } = this;
    const isRunning = message.status === "running";
    const isReasoning = isRunning && !message.text;
    this.element.ariaBusy = isRunning;
    this.details.hidden = !message.reasoning;
    if (!this.#isToggled) this.details.open = !message.text;
    redraw(this.summary, isReasoning, () => [isReasoning ? "Reasoning…" : "Reasoning"]);
    this.reasoning.show(message.reasoning, !isRunning);
    this.content.show(message.text, !isRunning);

    const isDropped = !isLast && wasRefused(message);
    const said = isRunning
      ? progressOf(message)
      : endingOf(message) + (isDropped ? " The model does not see this question." : "");
    const offersWays = isLast && !isBusy;
    this.note.classList.toggle("fault", FAULTS.includes(message.status));
    redraw(this.note, [said, offersWays], () =>
      said ? [element("span", {}, said), ...(offersWays ? this.waysOn() : [])] : [],
    );
    redraw(this.footer, [versions.length, message.status, message.stats, isBusy], () => {
      if (isRunning) return [];
      return [
        message.text && copyButton("Copy", () => message.text),
        !isBusy && iconButton("again", "Regenerate", () => this.again()),
        !isBusy && versionPicker(message, versions),
        summaryOf(message),
      ];
    });
  }
}
