// Starts the page, and shows the conversation that the address names after its #.
//
// state/     what the browser keeps        client/    what talks to the server
// messages/  the transcript                text/      Markdown, formulas and copying
// views/     everything around those       vendor/    libraries

import { byId } from "./dom.js";
import { scrollToEnd } from "./messages/scrolling.js";
import { drawTranscript } from "./messages/transcript.js";
import * as chats from "./state/chats.js";
import { loadDraftAttachments } from "./state/drafts.js";
import { on } from "./state/events.js";
import { drawButtons, focusInput, openComposer } from "./views/composer.js";
import { watchServer } from "./views/health.js";
import { drawList } from "./views/list.js";
import { uncover } from "./views/panels.js";
import "./views/picker.js";
import { checkSettings } from "./views/settings.js";

let current = "";
let frame = null;

function act(startAnswer) {
  if (chats.runningAnswers(current).length || !checkSettings()) return;
  startAnswer();
  scrollToEnd();
  focusInput();
}

function draw() {
  frame = null;
  if (current && !chats.conversations.has(current)) return open(); // it has been deleted
  document.title = current ? `${chats.conversations.get(current).title} · Outlast` : "Outlast";
  drawList(current);
  drawTranscript(current, act);
  drawButtons();
}

async function open() {
  if (!chats.conversations.has(location.hash.slice(1)))
    history.replaceState(null, "", location.pathname + location.search);
  const id = location.hash.slice(1);
  await Promise.all([chats.loadMessages(id), loadDraftAttachments(id)]);
  if (id !== location.hash.slice(1)) return; // the user has moved on
  current = id;
  openComposer(id);
  draw();
  scrollToEnd();
}

for (const change of ["chats", "models"]) on(change, () => (frame ??= requestAnimationFrame(draw)));
byId("chats").onclick = ({ target }) => {
  if (!target.closest("a")) return;
  uncover();
  focusInput();
};

await chats.loadList();
window.onhashchange = open;
await open();
watchServer();
