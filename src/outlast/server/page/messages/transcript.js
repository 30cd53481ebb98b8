// The branch of the conversation that is shown.

import { byId } from "../dom.js";
import * as chats from "../state/chats.js";
import { AnswerView } from "./answer.js";
import { QuestionView } from "./question.js";

const turns = byId("turns");
const views = []; // of the messages, in order

/** Another version has its own arrows, so the focus moves to those. */
function focusArrow(view, title) {
  const arrows = [...(view?.element.querySelectorAll(".versions button:enabled") ?? [])];
  (arrows.find((each) => each.title === title) ?? arrows[0])?.focus({ preventScroll: true });
}

/** `act` runs an action that starts an answer, if one can be started now. */
export function drawTranscript(conversation, act) {
  const thread = chats.thread(conversation);
  const isBusy = chats.runningAnswers(conversation).length > 0;
  const leftOut = thread.findLast(({ message }) => message.role === "assistant")?.message.leftOut;
  const firstChanged = views.findIndex((view, at) => view.message !== thread[at]?.message);
  const arrow = document.activeElement.closest(".versions button");
  for (const view of firstChanged < 0 ? [] : views.splice(firstChanged)) view.element.remove();
  thread.forEach(({ message, versions }, at) => {
    if (!views[at]) {
      views[at] = new (message.role === "user" ? QuestionView : AnswerView)(message, act);
      turns.append(views[at].element);
    }
    views[at].draw({ versions, isBusy, isLast: at === thread.length - 1 });
    views[at].element.classList.toggle("first-sent", at > 0 && at === leftOut);
  });
  if (arrow && !arrow.isConnected) focusArrow(views[firstChanged], arrow.title);
  byId("welcome").hidden = thread.length > 0;
}
