"""A gpt-oss reply is a list of messages, whose headers tell reasoning, text and calls apart:

<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>commentary to=functions.NAME json<|message|>{...}
"""

import re

from outlast.frontend.chat.harmony import final_header
from outlast.frontend.grammar import lark
from outlast.frontend.replies.cursor import Cursor, Reading
from outlast.frontend.replies.formats.base import Format, Schemas, arguments_of
from outlast.frontend.replies.transcript import Transcript
from outlast.frontend.thinking import CHANNEL, CONSTRAIN, END, HARMONY, MESSAGE, START

_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_ROLES = ("assistant", "user", "system", "developer", "all")  # a message to one of these calls nothing


def read_messages(cursor: Cursor, out: Transcript, calling: Format | None = None) -> Reading[None]:
    """Parses Harmony messages. Text without a header is content. Without `calling`, a tool message is reasoning."""
    opener = " to=" if (yield from cursor.accept(" to=")) else (yield from _next_header(cursor, out))
    while opener:
        header, marker = yield from cursor.word_before(MESSAGE, END)
        cursor.discard_pending()
        header, sink = opener + header, out.text
        if marker != MESSAGE:
            out.text(header.partition(f"{CHANNEL}final")[2].lstrip())  # an answer that lacks its <|message|>
            opener = yield from _next_header(cursor, out)
            continue
        name = next((each.removeprefix("functions.") for each in _RECIPIENT.findall(header) if each not in _ROLES), "")
        if calling and calling.is_name(name):
            out.call(name, calling.new_id())
            sink = out.arguments
        elif (name and not calling) or CHANNEL + HARMONY.label in header:
            sink = out.reasoning
        opener = yield from cursor.until(END, START, CHANNEL, sink=sink)
        out.end_block()
        if opener == END:
            opener = yield from _next_header(cursor, out)


def _next_header(cursor: Cursor, out: Transcript) -> Reading[str | None]:
    while (marker := (yield from cursor.until(END, START, CHANNEL, sink=out.text))) == END:
        pass
    return marker


class Harmony(Format):
    """The Harmony format. A call ends the reply, so there is at most one."""

    template_hints = (CHANNEL, "functions.")
    markers = HARMONY.markers

    def calls(self, rules: lark.Builder, schemas: Schemas) -> str:
        """Returns the grammar of a call and its header, whose recipient may come before or after the channel."""
        channel, kind = rules.marker(CHANNEL), f'{rules.marker(CONSTRAIN)}? "json" {rules.marker(MESSAGE)}'
        return lark.one_of(
            f'({channel} "commentary" {to} | {to} {channel} "commentary") " " {kind} {arguments_of(schema)}'
            for to, schema in ((lark.literal(f" to=functions.{name}"), each) for name, each in schemas.items())
        )

    def only_calls(self, rules: lark.Builder, calls: str) -> str:
        return calls

    def text_or_calls(self, rules: lark.Builder, calls: str) -> str:
        return f"{self.before_answer(rules)} {rules.define('TEXT', lark.text_without(CHANNEL))} | {calls}"

    def before_answer(self, rules: lark.Builder) -> str:
        return final_header(rules)
