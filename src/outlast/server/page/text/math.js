// A markdown-it plugin for LaTeX between $, $$, \( \) or \[ \]. It writes MathML, which browsers lay out themselves.

import temml from "../vendor/temml.js";

// The lengths are bounded, so that many openings without an end cost no more than their text.
const NO_BLANK_LINE = String.raw`(?:(?!\n\s*\n)[^]){1,3000}?`;
const DOLLARS = String.raw`(?<!\$)\$\$(?!\$)(?<dollars>${NO_BLANK_LINE})\$\$(?!\$)`;
const BRACKETS = String.raw`\\\[(?!\d+\\\])(?<brackets>${NO_BLANK_LINE})\\\]`; // "\[1\]" is a citation
const ROUND = String.raw`\\\((?<round>${NO_BLANK_LINE})\\\)`;
// "$5 and $10" is money. A formula has a space inside both dollars or neither, and no letter or digit just outside.
const IN_LINE = String.raw`(?:\\.|[^\\$\n\x60]){1,1000}?`;
const TIGHT = String.raw`(?=\S)${IN_LINE}(?<=\S)`;
const SPACED = String.raw`(?<!\d\s\$) ${IN_LINE} (?!\$\s\d)`;
const DOLLAR = String.raw`(?<![A-Za-z\d$])\$(?<dollar>${TIGHT}|${SPACED})\$(?![A-Za-z\d$])`;
const BLOCK = new RegExp(`(?:${DOLLARS}|${BRACKETS}) *$`, "my");
const INLINE = new RegExp(`${DOLLARS}|${BRACKETS}|${ROUND}|${DOLLAR}`, "y");
// With a macro of its own or a count of columns, a short formula could take any amount of time and memory.
const DEFINITION = /\\([gex]?def|(future)?let|(re)?newcommand|providecommand)/;
const MANY_COLUMNS = /begin\{align(ed)?at\*?\}(?!\{\d\})/;
const SIDES = ["top", "right", "bottom", "left"];

export const MATH_TAGS = `math mfrac mi mn mo mover mpadded mphantom mroot mrow mspace msqrt mstyle msub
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

/** Whether the text between dollars is part of a sentence, as in "cheap ($) or dear ($)" and "$(pwd)/$(date)". */
function isProse(text) {
  const hasWords = /\s/.test(text) && /[a-z]{2}/.test(text) && !/[\\^_=+<>]/.test(text);
  return hasWords || /^[),]|[(/]$|^ - $/.test(text);
}

function inlineRule(state, isSilent) {
  const match = matchAt(INLINE, state.src, state.pos);
  if (!match || state.pos + match[0].length > state.posMax) return false;
  if (isProse(match.groups.dollars ?? match.groups.dollar ?? "")) return false;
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

/** Frames, rules and strokes become classes, since the CSP allows no inline style and Chromium draws no <menclose>. */
function linesToClasses(holder) {
  for (const styled of holder.querySelectorAll("[style]")) {
    const sides = SIDES.filter((side) => /solid|dashed|double/.test(styled.style[`border-${side}-style`]));
    styled.classList.add(...(styled.style.border ? ["line-box"] : sides.map((side) => `line-${side}`)));
    styled.removeAttribute("style");
  }
  for (const enclosed of holder.querySelectorAll("menclose")) {
    const row = document.createElementNS(enclosed.namespaceURI, "mrow");
    row.classList.add(...(enclosed.getAttribute("notation")?.split(" ") ?? []).map((name) => `line-${name}`));
    row.append(...enclosed.childNodes);
    enclosed.replaceWith(row);
  }
}

/** Returns null for what is no valid formula. */
function mathML({ content, meta: { displayMode } }) {
  if (DEFINITION.test(content) || MANY_COLUMNS.test(content.replace(/\s/g, ""))) return null;
  const holder = document.createElement("span");
  try {
    temml.render(content, holder, { displayMode, throwOnError: true, maxSize: [10, 100] });
  } catch {
    return null;
  }
  linesToClasses(holder);
  return holder.innerHTML;
}

export function math(parser) {
  const html = (token) => mathML(token) ?? parser.utils.escapeHtml(token.meta.source);
  parser.inline.ruler.before("escape", "math", inlineRule);
  parser.block.ruler.after("fence", "math_block", blockRule, { alt: ["paragraph"] });
  parser.renderer.rules.math = (tokens, at) => html(tokens[at]);
  parser.renderer.rules.math_block = (tokens, at) => `<p>${html(tokens[at])}</p>`;
}
