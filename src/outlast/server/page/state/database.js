// The browser's IndexedDB. Nothing here throws: a failure is reported, and the page goes on from memory.
//
// Format 1, which every later release must open:
//   conversations  {id, title, changedAt, shown}, where `shown` is a message of the chosen branch
//   messages       {id, conversation, parent, createdAt, role, text}, and
//                  for a question {attachments: [{name, url} or {name, text}]}, where `url` is an image's data URL
//                  for an answer {reasoning, model, status, error, leftOut, response, sequence, stats}
//   drafts         {id, attachments}, where `id` is a conversation's, or empty for a new one
//   leftovers      {id}, a response that the server has yet to delete

import { emit } from "./events.js";

const FORMAT = 1;
const STORES = ["conversations", "messages", "drafts", "leftovers"];

const opened = new Promise((resolve, reject) => {
  const request = indexedDB.open(`outlast:${location.pathname}`, FORMAT);
  request.onupgradeneeded = () => {
    for (const name of STORES) request.result.createObjectStore(name, { keyPath: "id" });
    for (const field of ["conversation", "status"])
      request.transaction.objectStore("messages").createIndex(field, field);
  };
  request.onsuccess = () => {
    request.result.onversionchange = () => request.result.close(); // for a later release in another tab
    resolve(request.result);
  };
  request.onerror = () => reject(request.error);
});

const unsaved = new Map(); // writes in their order, so that what is stored never has a hole

const report = (error) => emit("storage", { kept: "Conversations", error });

/** Calls `work` with the stores by name, and returns its result once the transaction is committed. */
async function transact(mode, work) {
  const transaction = (await opened).transaction(STORES, mode);
  return new Promise((resolve, reject) => {
    transaction.onabort = () => reject(transaction.error ?? new Error("The transaction was aborted."));
    const result = work(Object.fromEntries(STORES.map((name) => [name, transaction.objectStore(name)])));
    transaction.oncomplete = () => resolve(result);
  });
}

/** Returns the records that the request of `query` finds. */
export async function read(query) {
  try {
    return (await transact("readonly", query)).result;
  } catch (error) {
    report(error);
    return [];
  }
}

/** Writes, along with the earlier writes that failed. It takes the place of the one with the same key. */
export async function write(key, work) {
  unsaved.set(key, work);
  await flush();
}

/** Deletes, which works even while storage is full. Writes whose keys start with `prefix` are dropped. */
export async function erase(prefix, work) {
  for (const key of unsaved.keys()) if (key.startsWith(prefix)) unsaved.delete(key);
  await transact("readwrite", work).then(flush, report);
}

async function flush() {
  const batch = new Map(unsaved);
  try {
    await transact("readwrite", (stores) => batch.forEach((work) => work(stores)));
  } catch (error) {
    report(error);
    return;
  }
  for (const [key, work] of batch) if (unsaved.get(key) === work) unsaved.delete(key);
  report();
}
