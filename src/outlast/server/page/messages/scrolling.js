// Follows the end of the conversation, until the reader scrolls up or selects some text.

import { byId } from "../dom.js";

const NEAR_END = 8; // pixels
const scroller = byId("scroller");
let isFollowing = true;
let lastTop = 0;

const distanceToEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;

function noteScrolling() {
  if (distanceToEnd() <= 1) isFollowing = true;
  else if (scroller.scrollTop < lastTop) isFollowing = false;
  else if (scroller.scrollTop > lastTop && distanceToEnd() <= NEAR_END) isFollowing = true;
  lastTop = scroller.scrollTop;
  byId("to-end").hidden = isFollowing;
}

export function scrollToEnd() {
  scroller.scrollTop = scroller.scrollHeight;
  noteScrolling();
}

function follow() {
  noteScrolling(); // its event may still be on its way
  const selection = getSelection();
  if (!selection.isCollapsed && scroller.contains(selection.anchorNode)) isFollowing = false;
  if (isFollowing) scrollToEnd();
}

const sizes = new ResizeObserver(follow);
sizes.observe(scroller);
sizes.observe(byId("turns"));
scroller.onscroll = noteScrolling;
byId("to-end").onclick = () => {
  getSelection().removeAllRanges();
  scrollToEnd();
};
