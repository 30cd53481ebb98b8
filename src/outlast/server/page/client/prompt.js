// Turns a branch of a conversation into a request of the Responses API.

import { pathTo } from "../state/chats.js";
import { requestFields } from "../state/settings.js";
import { takesImages } from "./models.js";

function attachmentPart({ name, url, text }, model) {
  if (!url) return { type: "input_text", text: `File: ${name}\n\n${text}\n` };
  return takesImages(model)
    ? { type: "input_image", image_url: url }
    : { type: "input_text", text: `[Image: ${name}]` };
}

function itemsOf({ role, text, reasoning, attachments }, model) {
  if (attachments?.length) {
    const parts = attachments.map((each) => attachmentPart(each, model));
    return [{ role, content: text ? [...parts, { type: "input_text", text }] : parts }];
  }
  if (!text) return [];
  const thoughts = reasoning ? [{ type: "reasoning", content: [{ type: "reasoning_text", text: reasoning }] }] : [];
  return [...thoughts, { role, content: text }];
}

/** Whether the server would not take this answer's question. Sent again, it would fail every later one too. */
export function wasRefused(answer) {
  return ["refused", "full"].includes(answer?.status) && !answer.text && !answer.reasoning;
}

/** If the answer already has some text, the model goes on from its end. */
export function requestFor(answer, model) {
  const path = pathTo(answer).slice(answer.leftOut);
  const input = path.filter((_, at) => !wasRefused(path[at + 1])).flatMap((message) => itemsOf(message, model));
  const request = { ...requestFields(), model: model.id, input };
  if (answer.text) request.chat_template_kwargs = { continue_final_message: true, add_generation_prompt: false };
  return request;
}

/** Returns how many messages to leave out so that the older half of the rest goes too. The question always stays. */
export function leavingOutMore(answer) {
  const earlierTurns = (pathTo(answer).length - 2 - answer.leftOut) / 2;
  return answer.leftOut + 2 * Math.ceil(earlierTurns / 2);
}
