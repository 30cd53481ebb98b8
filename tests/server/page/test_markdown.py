"""How a model's text is shown."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.page import COUNTING

pytestmark = pytest.mark.exhaustive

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
        "math[display=block] .boxed": ["x"],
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


def test_growing_text_looks_like_the_whole_and_is_parsed_in_linear_time(tab):
    grown, whole, _ = tab.page.evaluate(GROW, [DOCUMENT, 1])
    assert grown == whole
    short, long = (tab.page.evaluate(GROW, [DOCUMENT * copies, 29]) for copies in (5, 40))
    assert long[0] == long[1]
    assert long[2] < 10 * short[2]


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
