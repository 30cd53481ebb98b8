"""How a model's text is shown."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.page import COUNTING

pytestmark = pytest.mark.slow

CODE = 'def less(a, b):\n\treturn a < b  # "<b>"'
DOCUMENT = f"""\
# Title

Some **bold** text, `x < y`, main.py and https://example.com/a.

3. three

4. four
   - nested

```python
{CODE}
```
| a | b |
|:-|-:|
| 1 | 2 |

From $5 to $10, $a_1 * b_1$ and \\( \\frac{{1}}{{2}} \\) are not $\\nonsense$:
\\[
\\boxed{{x}}
- y
\\]

> quoted\r
> twice\r
\r
Heading
---

    indented

    code
"""
UNSAFE = """\
<img src=x onerror="document.title=1"><script>document.title=1</script><style>*{color:red}</style>

<iframe src="/health"></iframe> <a href="javascript:document.title=1">raw</a>

![near](/version) ![far](http://example.com/a.png) ![data](data:image/png;base64,AAAA) ![ref][r]

[a](javascript:document.title=1) [b](JaVaScRiPt&#58;alert(1)) [c](data:text/html,x) [d](/metrics) [e](//example.com)
<javascript:alert(1)> [f](http://example.com/ "x\\" onclick=\\"alert(1)")

$\\href{javascript:alert(1)}{a}$ $\\includegraphics{/version}$ $\\style{position:fixed}{b}$ $\\text{<img src=x>}$

```"><img src=x>
<img src=x>
```

[r]: http://example.com/r.png
"""
# Feeds a text in pieces, and draws each at once. Returns the HTML, and how many characters were parsed.
GROW = """async ([text, step]) => {
  const { Prose } = await import("./page/text/prose.js");
  const { default: MarkdownIt } = await import("./page/vendor/markdown-it.js");
  const [grown, whole] = [0, 1].map(() => new Prose(document.createElement("div")));
  const [parse, wait] = [MarkdownIt.prototype.parse, setTimeout];
  let parsed = 0, due;
  MarkdownIt.prototype.parse = function (source, env) {
    parsed += source.length;
    return parse.call(this, source, env);
  };
  window.setTimeout = (work) => (due = work, 1);
  for (let end = step; end < text.length + step; end += step) { grown.show(text.slice(0, end), false); due(); }
  [MarkdownIt.prototype.parse, window.setTimeout] = [parse, wait];
  whole.show(text, true);
  return [grown.element.innerHTML, whole.element.innerHTML, parsed];
}"""
SHOW = """async (text) => {
  const { Prose } = await import("./page/text/prose.js");
  turns.replaceChildren(Object.assign(document.createElement("div"), {className: "prose"}));
  new Prose(turns.firstChild).show(text, true);
}"""


def shown(tab, text):
    tab.page.evaluate(SHOW, text)
    return tab.page.locator(".prose")


def test_markdown_is_rendered_and_code_is_copied_without_a_secure_context(tab, stage):
    stage.say(DOCUMENT)
    tab.ask("Show me")
    for selector, texts in {
        "h1, h2": ["Title", "Heading"],
        "strong": ["bold"],
        "a": ["https://example.com/a"],
        "ol[start='3'] ul li": ["nested"],
        "td.right": ["2"],
        "p:has(mfrac)": [re.compile(r"^From \$5 to \$10, .* are not \$\\nonsense\$:$")],
        "msub": ["a1", "b1"],
        "math[display=block] .line-box": ["x"],
        ".hljs-keyword": ["def", "return"],
    }.items():
        expect(tab.answers.locator(selector)).to_have_text(texts)
    assert tab.page.evaluate("[isSecureContext, blocked]") == [False, []]
    for button, text in ((tab.button("Copy code").first, CODE), (tab.button("Copy").last, DOCUMENT.replace("\r", ""))):
        button.click()
        tab.input.fill("")
        tab.input.press("ControlOrMeta+v")
        expect(tab.input).to_have_value(text)


def test_text_from_a_user_or_a_model_never_runs_or_loads_anything(tab, stage):
    stage.say(f"<think>\n{UNSAFE}</think>{UNSAFE}")
    requests = []
    tab.page.on("request", lambda request: requests.append(request.url.removeprefix(stage.url)))
    tab.ask(UNSAFE)
    assert tab.questions.all_text_contents() == [UNSAFE]
    expect(tab.answers).to_contain_text(["<script>document.title=1</script>"])
    expect(
        tab.page.locator(":is(#turns, #list) :is(img, script, style, iframe, [onclick], [style], [src])")
    ).to_have_count(0)
    links = tab.page.locator("#turns a").evaluate_all("all => all.map(a => [a.href, a.rel, a.target])")
    assert {(href.removeprefix("http://example.com/"), *rest) for href, *rest in links} == {
        (path, "noopener noreferrer", "_blank") for path in ("a.png", "r.png", "")
    }
    assert [each for each in requests if not each.startswith(("v1/", "metrics?", "page/icon"))] == []
    assert tab.page.evaluate("blocked") == []


def test_prices_and_variables_stay_text_and_formulas_do_not(tab):
    for text in (
        "$5-$10, US$5 and US$6, $5/$6, or $5 + $3",
        "5 $ - 10 $, and $ 5 + $ 3 = $ 8",
        "From $1,000 ($) up, or $20 (about 18$)",
        "Cheap ($) or dear ($), Anna's ($$) and Ben's ($$)",
        "$ - $$, $$ to $$$, $$ - $$ or $$$$",
        "Price: $$ Rating: 4 Price: $$",
        "${A}/${B} and $(pwd)/$(date) and $HOME/$USER",
    ):
        assert shown(tab, text).text_content() == text
    assert shown(tab, r"As in \[1\].").text_content() == "As in [1]."
    formulas = shown(tab, r"$ x = 2 $, $ AB $, $\$18$, $5$, $xy$, $(a, b)$, $-$, $Na^+$ and $$ax + by$$").locator(
        "math"
    )
    assert formulas.all_text_contents() == ["x=2", "AB", "$18", "5", "xy", "(a,b)", "\N{MINUS SIGN}", "Na+", "ax+by"]


def test_the_lines_that_give_a_formula_its_meaning_are_drawn(tab):
    """Without its bar, a third would read as 0.3."""
    forms = [r"0.\overline{3}", r"0.\underline{3}", r"0.\cancel{3}"]
    for form in (*forms, r"\begin{array}{c|c}0&3\end{array}", r"\begin{array}{c}0\\\hline3\end{array}"):
        styles = (
            shown(tab, f"$${form}$$")
            .locator("math *")
            .evaluate_all(
                "all => all.map(it => getComputedStyle(it)).map(it => `${it.borderStyle} ${it.backgroundImage}`)"
            )
        )
        assert sum("solid" in each or "gradient" in each for each in styles) == 1, form


def test_a_formula_can_neither_hang_nor_widen_the_page(tab):
    macros = r"$$\def\a{" + "x" * 2000 + r"}\def\b{" + r"\a" * 30 + "}" + r"\b" * 30 + "$$"
    for text in (macros, r"$$\begin{alignat}{999999999}a\end{alignat}$$"):
        assert shown(tab, text).text_content() == text
    assert shown(tab, r"$$\begin{alignat}{2}0&\le t\end{alignat}$$").locator("mtable").count() == 1
    assert shown(tab, f"${'x+' * 150}x$").locator("math").count() == 1
    assert tab.page.evaluate("scroller.scrollWidth - scroller.clientWidth") == 0


def test_br_breaks_a_line_only_in_a_table(tab):
    prose = shown(tab, "Use <br>.\n\n|a|b|c|\n|-|-|-|\n|one<br>two<b>|`<br>`||")
    assert prose.locator("p, td").all_inner_texts() == ["Use <br>.", "one\ntwo<b>", "<br>", ""]


def test_growing_text_looks_like_the_whole_and_is_parsed_in_linear_time(tab):
    grown, whole, _ = tab.page.evaluate(GROW, [DOCUMENT, 1])
    assert grown == whole
    short, long = (tab.page.evaluate(GROW, [DOCUMENT * copies, 29]) for copies in (5, 40))
    assert long[0] == long[1]
    assert long[2] < 10 * short[2]


@pytest.mark.exhaustive
def test_streaming_leaves_the_readers_place_and_selection_alone(tab, stage):
    stage.say("Line\n\n" * 40, f"Pick this. {COUNTING * 20}")
    tab.ask("Fill the screen")
    at_end = "() => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 2"
    expect(tab.button("Regenerate")).to_be_in_viewport()
    stage.faults.add("dawdle", times=10**6)
    tab.send("Go on")
    expect(tab.answers.last).to_contain_text("Pick this. 0")
    text = tab.answers.last.locator("p")
    text.evaluate("p => getSelection().setBaseAndExtent(p.firstChild, 0, p.firstChild, 9)")
    tab.page.evaluate("scroller.scrollTop = 100")
    length = len(text.text_content())
    expect(text).to_contain_text((f"Pick this. {COUNTING * 20}")[: length + 120].strip())
    assert tab.page.evaluate("[getSelection().toString(), scroller.scrollTop]") == ["Pick this", 100]
    tab.page.click("#to-end")
    expect(text).to_contain_text((f"Pick this. {COUNTING * 20}")[: length + 330].strip())
    tab.page.click("#stop")
    expect(tab.button("Continue")).to_be_in_viewport()
    assert tab.page.evaluate(at_end)
