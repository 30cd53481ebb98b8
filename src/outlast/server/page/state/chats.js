// The conversations. Each is a tree of messages, in which an edit or a new answer is a sibling of the old one.
// A message never changes once it has ended, so two tabs cannot overwrite each other: at worst they make two branches.

import { erase, read, write } from "./database.js";
import { emit } from "./events.js";
import { preferences } from "./preferences.js";

const TITLE_LENGTH = 80;

export const conversations = new Map();
const trees = new Map(); // by conversation, the messages that have been read so far, by id
const otherTabs = new BroadcastChannel(`outlast:1:${location.pathname}`);

/** crypto.randomUUID is missing over plain HTTP. */
function newId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(12)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

function treeOf(conversation) {
  if (!trees.has(conversation)) trees.set(conversation, new Map());
  return trees.get(conversation);
}

/** Takes in a message from storage or from another tab. An answer that runs here only takes its ending. */
function adopt(message) {
  const tree = treeOf(message.conversation);
  if (!tree.has(message.id)) tree.set(message.id, message);
  else if (message.status !== "running") Object.assign(tree.get(message.id), message);
}

/** Reads the list of conversations, and the answers that were running. */
export async function loadList() {
  for (const each of await read((stores) => stores.conversations.getAll())) conversations.set(each.id, each);
  (await read(({ messages }) => messages.index("status").getAll("running"))).forEach(adopt);
  emit("chats");
}

export async function loadMessages(conversation) {
  (await read(({ messages }) => messages.index("conversation").getAll(conversation))).forEach(adopt);
}

/** Returns the running answers of one conversation, or of all. */
export function runningAnswers(conversation) {
  const some = conversation === undefined ? [...trees.values()] : [treeOf(conversation)];
  return some.flatMap((tree) => [...tree.values()].filter(({ status }) => status === "running"));
}

/** Returns the messages from the start of the conversation up to this one. */
export function pathTo(message) {
  const path = [];
  for (let each = message; each; each = treeOf(each.conversation).get(each.parent)) path.push(each);
  return path.reverse();
}

/** Returns the branch that is shown, as messages with all their versions. Past the chosen message, the newest wins. */
export function thread(conversation) {
  const tree = treeOf(conversation);
  const inOrder = [...tree.values()].sort((one, other) => one.createdAt - other.createdAt);
  const children = Map.groupBy(inOrder, ({ parent }) => parent);
  const path = pathTo(tree.get(conversations.get(conversation)?.shown));
  for (let next; (next = children.get(path.at(-1)?.id ?? null));) path.push(next.at(-1));
  return path.map((message) => ({ message, versions: children.get(message.parent) }));
}

export function create(text) {
  const title = [
    ...text
      .trim()
      .slice(0, 10 * TITLE_LENGTH)
      .replace(/\s+/g, " "),
  ]
    .slice(0, TITLE_LENGTH)
    .join("");
  const id = newId();
  conversations.set(id, { id, title });
  return id;
}

export async function update(id, fields) {
  const conversation = Object.assign(conversations.get(id), fields);
  emit("chats");
  await write(id, (stores) => stores.conversations.put(conversation));
  if (conversations.has(id)) otherTabs.postMessage({ conversation });
}

/** Adds a message and shows it. It is stored by `save`. */
export function add(conversation, parent, fields) {
  const message = { id: newId(), conversation, parent, createdAt: Date.now(), ...fields };
  treeOf(conversation).set(message.id, message);
  // An answer is its question's newest, so this shows it too, and still holds if it is never stored.
  update(conversation, { shown: message.role === "user" ? message.id : parent, changedAt: message.createdAt });
  return message;
}

/** Stores a message, unless another tab has deleted its conversation or has ended it first. */
export async function save(message) {
  emit("chats");
  await write(`${message.conversation}/${message.id}`, (stores) => {
    const owner = stores.conversations.getKey(message.conversation);
    stores.messages.get(message.id).onsuccess = ({ target: { result: stored } }) => {
      if (stored && stored.status !== "running") Object.assign(message, stored);
      else if (owner.result) stores.messages.put(message);
    };
  });
  emit("chats");
  otherTabs.postMessage({ message });
}

export async function remove(id) {
  forget(id);
  preferences.set(`draft:${id}`);
  await erase(id, (stores) => {
    stores.conversations.delete(id);
    stores.drafts.delete(id);
    stores.messages.index("conversation").getAllKeys(id).onsuccess = ({ target }) => {
      for (const key of target.result) stores.messages.delete(key);
    };
  });
  otherTabs.postMessage({ removed: id });
}

function forget(id) {
  conversations.delete(id);
  trees.delete(id);
  emit("chats");
}

otherTabs.onmessage = ({ data: { conversation, message, removed } }) => {
  if (conversation) conversations.set(conversation.id, conversation);
  if (message && conversations.has(message.conversation)) adopt(message);
  if (removed) forget(removed);
  emit("chats");
};
