// A markdown-it plugin for LaTeX between $, $$, \( \) or \[ \]. It writes MathML, which browsers lay out themselves.

import temml from "../vendor/temml.js";

// The lengths are bounded, so that many openings without an end cost no more than their text.
const NO_BLANK_LINE = String.raw`(?:(?!\n\s*\n)[^]){1,3000}?`;
const DISPLAYED = String.raw`\$\$(?<dollars>${NO_BLANK_LINE})\$\$|\\\[(?<brackets>${NO_BLANK_LINE})\\\]`;
const ROUND = String.raw`\\\((?<round>${NO_BLANK_LINE})\\\)`;
// "$5 and $10" is money: a formula has no space just inside its dollars, and no letter or digit just outside.
const DOLLAR = String.raw`(?<![A-Za-z\d])\$(?=\S)(?<dollar>[^$\n\x60]{1,1000}?)(?<=\S)\$(?![A-Za-z\d])`;
const BLOCK = new RegExp(`(?:${DISPLAYED}) *$`, "my");
const INLINE = new RegExp(`${DISPLAYED}|${ROUND}|${DOLLAR}`, "y");

export const MATH_TAGS = `math menclose mfrac mi mn mo mover mpadded mphantom mroot mrow mspace msqrt mstyle msub
  msubsup msup mtable mtd mtext mtr munder munderover`.split(/\s+/);
export const MATH_ATTRIBUTES = `accent display displaystyle fence form largeop linethickness lspace mathvariant maxsize
  minsize movablelimits rspace scriptlevel stretchy width`.split(/\s+/);

function matchAt(pattern, text, at) {
  pattern.lastIndex = at;
  return "$\\".includes(text[at]) ? pattern.exec(text) : null;
}

function tokenOf(state, type, match) {
  const { dollars, brackets, round, dollar } = match.groups;
  const meta = { source: match[0], displayMode: Boolean(dollars ?? brackets) };
  return Object.assign(state.push(type, "math", 0), { content: dollars ?? brackets ?? round ?? dollar, meta });
}

function inlineRule(state, isSilent) {
  const match = matchAt(INLINE, state.src, state.pos);
  if (!match || state.pos + match[0].length > state.posMax) return false;
  if (!isSilent) tokenOf(state, "math", match);
  state.pos += match[0].length;
  return true;
}

/** As part of a paragraph, a formula's lines that start with "-" or "=" would be read as Markdown. */
function blockRule(state, line, endLine, isSilent) {
  const match = matchAt(BLOCK, state.src, state.bMarks[line] + state.tShift[line]);
  const next = match && line + match[0].split("\n").length;
  if (!match || next > endLine || /\n *>/.test(match[0])) return false; // in a quote, its lines hold the marks
  if (isSilent) return true;
  tokenOf(state, "math_block", match).map = [line, next];
  state.line = next;
  return true;
}

/** Returns null for what is no valid formula. The CSP allows no inline style, so a frame becomes a class. */
function mathML({ content, meta: { displayMode } }) {
  const holder = document.createElement("span");
  try {
    temml.render(content, holder, { displayMode, throwOnError: true, maxSize: [10, 100] });
  } catch {
    return null;
  }
  for (const styled of holder.querySelectorAll("[style]")) {
    if (styled.style.border) styled.classList.add("boxed");
    styled.removeAttribute("style");
  }
  return holder.innerHTML;
}

export function math(parser) {
  const html = (token) => mathML(token) ?? parser.utils.escapeHtml(token.meta.source);
  parser.inline.ruler.before("escape", "math", inlineRule);
  parser.block.ruler.after("fence", "math_block", blockRule, { alt: ["paragraph"] });
  parser.renderer.rules.math = (tokens, at) => html(tokens[at]);
  parser.renderer.rules.math_block = (tokens, at) => `<p>${html(tokens[at])}</p>`;
}
