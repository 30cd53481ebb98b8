// What has been typed and attached but not sent, for each conversation. The id of a new conversation is empty.
// The text is in Web Storage, which is written at once, so a reload cannot lose the last keystroke.

import { read, write } from "./database.js";
import { preferences } from "./preferences.js";

const attachments = new Map();

export function draftText(id) {
  return preferences.get(`draft:${id}`) ?? "";
}

export function setDraftText(id, text) {
  preferences.set(`draft:${id}`, text || undefined);
}

export async function loadDraftAttachments(id) {
  const [stored] = await read(({ drafts }) => drafts.getAll(id));
  if (!attachments.has(id)) attachments.set(id, stored?.attachments ?? []);
}

export function draftAttachments(id) {
  return attachments.get(id) ?? [];
}

export function setDraftAttachments(id, list) {
  attachments.set(id, list);
  write(`${id}/draft`, ({ drafts }) => (list.length ? drafts.put({ id, attachments: list }) : drafts.delete(id)));
}
