// Turns a model's Markdown into elements that can neither run nor load anything.
// markdown-it writes no HTML of the model's, DOMPurify keeps only the tags below, and the server's CSP is a third line.

import DOMPurify from "../vendor/dompurify.js";
import highlighter from "../vendor/highlight.js";
import MarkdownIt from "../vendor/markdown-it.js";
import { math, MATH_ATTRIBUTES, MATH_TAGS } from "./math.js";

const HIGHLIGHTED_LENGTH = 20_000; // characters of one block of code. Some grammars are slow on more.
const SAFE_LINK = /^(https?:\/\/|mailto:)/i;
const TAGS = "a blockquote br code div em h1 h2 h3 h4 h5 h6 hr li ol p pre s span strong table tbody td th thead tr ul";
const ALLOWED = {
  ALLOWED_TAGS: [...TAGS.split(" "), ...MATH_TAGS],
  ALLOWED_ATTR: ["class", "href", "start", "title", ...MATH_ATTRIBUTES],
  ADD_URI_SAFE_ATTR: ["start", ...MATH_ATTRIBUTES],
  ALLOWED_URI_REGEXP: SAFE_LINK,
  ALLOW_DATA_ATTR: false,
  ALLOW_ARIA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};

const parser = new MarkdownIt({ html: false, linkify: true, breaks: true }).use(math);
const { escapeHtml } = parser.utils;
parser.validateLink = (url) => SAFE_LINK.test(url);
parser.linkify.set({ fuzzyLink: false }); // or a file such as main.py would be a site

function code(tokens, at) {
  const { info, content } = tokens[at];
  const [language] = info.trim().split(/\s/, 1);
  const text = content.replace(/\n$/, "");
  const isHighlighted = text.length <= HIGHLIGHTED_LENGTH && highlighter.getLanguage(language);
  const html = isHighlighted ? highlighter.highlight(text, { language }).value : escapeHtml(text);
  return `<div class="code"><div><span>${escapeHtml(language)}</span></div><pre><code>${html}</code></pre></div>`;
}

/** An image is a link to it. */
function image(tokens, at) {
  const url = tokens[at].attrGet("src");
  return `<a href="${escapeHtml(url)}">${escapeHtml(tokens[at].content || url)}</a>`;
}

/** The CSP allows no inline style, so a column's alignment is a class. */
function cell(tokens, at) {
  const [, side = ""] = tokens[at].attrGet("style")?.split(":") ?? [];
  return `<${tokens[at].tag} class="${side}">`;
}

/** A cell has no other way to break a line, so there <br> does. */
function markCellText({ tokens }) {
  const cells = tokens.filter((_, at) => ["th_open", "td_open"].includes(tokens[at - 1]?.type));
  for (const each of cells.flatMap(({ children }) => children)) if (each.type === "text") each.type = "cell_text";
}

function cellText(tokens, at) {
  const lines = tokens[at].content.split(/<br ?\/?>/i);
  return lines.map(escapeHtml).join("<br>");
}

parser.core.ruler.push("cell_text", markCellText);
Object.assign(parser.renderer.rules, { fence: code, code_block: code, image });
Object.assign(parser.renderer.rules, { th_open: cell, td_open: cell, cell_text: cellText });

function elementsOf(tokens) {
  const fragment = DOMPurify.sanitize(parser.renderer.render(tokens, parser.options, {}), ALLOWED);
  for (const link of fragment.querySelectorAll("a"))
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
  for (const block of fragment.children) block.dir = "auto";
  return [...fragment.children];
}

/** Returns an element for each block. */
export function render(text) {
  return elementsOf(parser.parse(text, {}));
}

/**
 * Renders text that is still growing. More text can change only its last two blocks, as when a "2" after a list becomes
 * its next item. Returns the elements of the earlier blocks, the `length` of their text, and the elements of the rest.
 */
export function renderGrowing(text) {
  const tokens = parser.parse(text, {});
  const first = tokens.filter(({ level, map }) => level === 0 && map).at(-2) ?? tokens[0];
  const at = Math.max(tokens.indexOf(first), 0);
  const lineEnds = /\r\n?|\n/g;
  for (let line = 0; at && line < first.map[0]; line++) lineEnds.exec(text);
  return { settled: elementsOf(tokens.slice(0, at)), length: lineEnds.lastIndex, open: elementsOf(tokens.slice(at)) };
}
