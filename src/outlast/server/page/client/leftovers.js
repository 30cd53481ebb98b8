// Deletes responses from the server as soon as the page is done with them. While it is away, they wait in a list.

import { read, write } from "../state/database.js";
import { deleteResponse } from "./api.js";

const waiting = new Set();

export async function discard(id) {
  waiting.add(id);
  write(id, ({ leftovers }) => leftovers.put({ id }));
  try {
    await deleteResponse(id);
  } catch (error) {
    if (error.status !== 404) return;
  }
  waiting.delete(id);
  await write(id, ({ leftovers }) => leftovers.delete(id));
}

export async function discardLeftovers() {
  const stored = await read(({ leftovers }) => leftovers.getAllKeys());
  for (const id of new Set([...stored, ...waiting])) await discard(id);
}
