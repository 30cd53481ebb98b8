// Shows Markdown as it arrives. Only the last blocks are parsed again, so the work grows with the text and no faster.

import { copyButton } from "./clipboard.js";
import { render, renderGrowing } from "./markdown.js";
import { patchChildren } from "./patch.js";

const REST = 8; // times the duration of a render, before the next. It bounds the cost of one very long block.
const LEAST_REST_MS = 30;

function withCopyButtons(blocks) {
  // The code is found from the button, since patching may keep a button and replace the nodes that it was made with.
  const codeOf = (button) => button.closest(".code").lastChild.textContent;
  for (const pre of blocks.flatMap((block) => [...block.querySelectorAll("pre")])) {
    pre.previousSibling.append(copyButton("Copy code", codeOf));
  }
  return blocks;
}

export class Prose {
  #text = "";
  #isWhole = false;
  #settledLength = 0;
  #settledBlocks = 0;
  #timer = null;
  #restsUntil = 0;

  constructor(element) {
    this.element = element;
  }

  /** Until the text is whole, it may only grow. */
  show(text, isWhole) {
    if (text.length === this.#text.length && isWhole === this.#isWhole) return;
    [this.#text, this.#isWhole] = [text, isWhole];
    if (isWhole) {
      clearTimeout(this.#timer);
      patchChildren(this.element, withCopyButtons(render(text))); // in one piece, since a link may be defined far away
    } else {
      this.#timer ??= setTimeout(() => this.#grow(), this.#restsUntil - performance.now());
    }
  }

  #grow() {
    const startedAt = performance.now();
    const { settled, length, open } = renderGrowing(this.#text.slice(this.#settledLength));
    patchChildren(this.element, withCopyButtons([...settled, ...open]), this.#settledBlocks);
    this.#settledLength += length;
    this.#settledBlocks += settled.length;
    this.#timer = null;
    this.#restsUntil = performance.now() + Math.max(LEAST_REST_MS, REST * (performance.now() - startedAt));
  }
}
