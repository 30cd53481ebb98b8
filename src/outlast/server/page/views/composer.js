// The input, with its attachments.

import { ask, stop } from "../client/answers.js";
import { attachmentOf, isImage } from "../client/attachments.js";
import { chosenModel, needsKey, takesImages } from "../client/models.js";
import { byId, fitHeight, isSendKey, isTouchScreen } from "../dom.js";
import { chipOf } from "../messages/attachment.js";
import { scrollToEnd } from "../messages/scrolling.js";
import * as chats from "../state/chats.js";
import * as drafts from "../state/drafts.js";
import { on } from "../state/events.js";
import { askForKey } from "./key.js";
import { notify } from "./notices.js";
import { checkSettings } from "./settings.js";

const DOUBLE_CLICK_MS = 500;
const input = byId("message");
let current = "";
let reading = null; // while files are being attached, a promise of whether any could not be
let clickedAt = -Infinity;

function complain(text) {
  notify("input", text, { isDismissible: true });
}

/** On a touch screen the keyboard would cover the answer. */
export function focusInput() {
  if (!isTouchScreen()) input.focus();
}

function setAttachments(conversation, list) {
  drafts.setDraftAttachments(conversation, list);
  drawAttachments();
}

function drawAttachments() {
  const list = drafts.draftAttachments(current);
  const remove = (attachment) => {
    const others = list.filter((each) => each !== attachment);
    setAttachments(current, others);
    complain();
    focusInput();
  };
  byId("attached").replaceChildren(...list.map((each) => chipOf(each, () => remove(each))));
}

function imageRefusal() {
  const model = chosenModel();
  return model && !takesImages(model) ? `${model.id} takes no images.` : null;
}

async function readFiles(conversation, files) {
  const complaints = new Set();
  for (const file of files) {
    try {
      if (isImage(file) && imageRefusal()) throw new Error(imageRefusal());
      const attachment = await attachmentOf(file);
      setAttachments(conversation, [...drafts.draftAttachments(conversation), attachment]);
    } catch (error) {
      complaints.add(error.message);
    }
  }
  complain([...complaints].join(" "));
  return complaints.size > 0;
}

async function attach(files) {
  const conversation = current;
  const own = Promise.resolve(reading).then(() => readFiles(conversation, files));
  reading = own;
  focusInput();
  await own;
  if (reading === own) reading = null;
}

async function send() {
  const conversation = current;
  if (await reading) return; // the question was meant to go with that file
  if (conversation !== current) return; // the input now holds another conversation's draft
  const text = input.value;
  const attachments = drafts.draftAttachments(current);
  if (chats.runningAnswers(current).length || !(text.trim() || attachments.length) || !checkSettings()) return;
  if (needsKey) return askForKey();
  const refusal = attachments.some(({ url }) => url) && imageRefusal();
  if (refusal) return complain(`${refusal} Remove them, or choose another model.`);
  complain();
  input.value = "";
  input.oninput();
  setAttachments(current, []);
  if (!current) location.hash = current = chats.create(text.trim() || attachments[0].name);
  ask(current, chats.thread(current).at(-1)?.message.id ?? null, text, attachments);
  drawButtons();
  scrollToEnd();
}

export function drawButtons() {
  const isAnswering = chats.runningAnswers(current).length > 0;
  byId("send").hidden = isAnswering;
  byId("stop").hidden = !isAnswering;
}

/** The conversation's messages and its draft's attachments must have been loaded. */
export function openComposer(conversation) {
  if (conversation !== current) complain();
  current = conversation;
  if (input.value !== drafts.draftText(current)) input.value = drafts.draftText(current);
  input.disabled = false;
  fitHeight(input);
  drawAttachments();
  focusInput();
}

/** Send and Stop take each other's place, so the second click of a double click would undo the first. */
function onFirstClick(action) {
  return ({ detail, timeStamp }) => {
    if (detail <= 1 && timeStamp > clickedAt + DOUBLE_CLICK_MS) action();
    clickedAt = timeStamp;
  };
}

byId("send").onclick = onFirstClick(send);
byId("stop").onclick = onFirstClick(() => stop(current));
byId("composer").onclick = focusInput;
input.oninput = () => {
  drafts.setDraftText(current, input.value);
  fitHeight(input);
};
input.onkeydown = (event) => {
  if (!isSendKey(event)) return;
  event.preventDefault();
  send();
};

byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = "";
};
input.onpaste = (event) => {
  const { files, types } = event.clipboardData;
  const isDocument = types.includes("text/plain") && types.includes("text/html"); // office programs add its picture
  if (!files.length || isDocument) return;
  event.preventDefault();
  attach([...files]);
};
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    byId("composer").classList.toggle("target", type === "dragover");
    if (type === "drop") attach([...event.dataTransfer.files]);
  });
}
on("models", () => {
  const label = imageRefusal() ? "Attach text files" : "Attach images or text files";
  Object.assign(byId("attach"), { title: label, ariaLabel: label });
});
