"""Reads a reply's reasoning, and finds the calls that a model makes before it has closed the reasoning."""

from outlast.frontend.replies.cursor import Cursor, Reading
from outlast.frontend.replies.formats.base import Openers
from outlast.frontend.replies.literals import decoded
from outlast.frontend.replies.transcript import Block, Transcript
from outlast.frontend.thinking import GEMMA, HARMONY, Tags, Thinking


def read_first_thought(cursor: Cursor, out: Transcript, state: Thinking, tags: Tags, openers: Openers) -> Reading[bool]:
    """Reads the reasoning that a reply begins with. Returns whether there was any."""
    may_open = state is not Thinking.OFF and tags != HARMONY
    if opened := may_open and (yield from cursor.expect(tags.open)):
        yield from cursor.accept(tags.label.rstrip())
    if opened or state is Thinking.BEGUN:
        yield from read_thought(cursor, out, tags, openers)
        return True
    if may_open and tags == GEMMA and (yield from cursor.accept(tags.label)):
        # It may leave out the opening tag. Only the closing tag then tells a thought from an answer.
        text = yield from cursor.recorded(cursor.before(tags.close, *openers))
        if (yield from cursor.accept(tags.close)):
            cursor.discard_pending()
            out.reasoning(text)
            out.end_block()
            return True
    return False


def read_thought(cursor: Cursor, out: Transcript, tags: Tags, openers: Openers) -> Reading[None]:
    """Reads an opened thought through its closing tag."""
    inside = Cursor()  # which ends at the closing tag, so that a broken call cannot swallow the answer
    reading = _read_drafts(inside, out, openers)

    def feed(text: str, *, last: bool = False) -> None:
        inside.feed(text, last=last)
        next(reading, None)

    out.end_block()
    yield from cursor.until(tags.close, sink=feed)
    feed("", last=True)
    out.end_block()
    for character in tags.gap:
        yield from cursor.accept(character)
    cursor.discard_pending()


def _read_drafts(cursor: Cursor, out: Transcript, openers: Openers) -> Reading[None]:
    while opener := (yield from cursor.until(*openers, sink=out.reasoning)):
        form, scratch = openers[opener], Transcript(may_call=True)
        text = opener + (yield from cursor.recorded(form.read_calls(cursor, scratch, opener)))
        cursor.emit_pending(scratch.text)
        if scratch.blocks and all(block.name in form.use.tools and _is_whole(block) for block in scratch.blocks):
            out.draft(text, scratch.blocks)
        else:
            out.reasoning(text)


def _is_whole(call: Block) -> bool:
    return isinstance(decoded(call.text), dict)
