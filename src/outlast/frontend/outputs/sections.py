"""Tells a reply's answer from its reasoning and markup, token by token, so that stop strings see the answer alone."""

from collections.abc import Mapping
from typing import NamedTuple

from outlast.frontend.thinking import CHANNEL, END, HARMONY, MESSAGE, START, Tags, Thinking


class Section(NamedTuple):
    """A state of the `Splitter`. `exits` maps each marker that ends the section to the next section's name."""

    is_answer: bool
    exits: Mapping[str, str]
    otherwise: str | None = None  # the next section, unless a marker comes at once


class Splitter(NamedTuple):
    """A state machine over a reply's sections. It is immutable, so that beams can fork it."""

    sections: Mapping[str, Section]
    name: str
    held: str = ""  # may yet become a marker

    @property
    def in_answer(self) -> bool:
        section = self.sections[self.name]
        return self.sections[section.otherwise].is_answer if section.otherwise else section.is_answer

    def split(self, more: str) -> tuple["Splitter", list[tuple[str, bool]]]:
        """Returns the next state, and the pieces of text that are decided, each with whether it is in the answer."""
        name, text, at = self.name, self.held + more, 0
        pieces = []
        while at < len(text):
            section, rest = self.sections[name], text[at:]
            if marker := next(filter(rest.startswith, section.exits), None):
                pieces += [(text[:at], section.is_answer), (marker, False)]
                name, text, at = section.exits[marker], rest[len(marker) :], 0
            elif any(marker.startswith(rest) for marker in section.exits):
                break
            elif section.otherwise:
                name = section.otherwise
            else:
                at += 1
        pieces.append((text[:at], self.sections[name].is_answer))
        return Splitter(self.sections, name, text[at:]), [piece for piece in pieces if piece[0]]


_BLANKS = ("", " ", "\n", "\n\n")  # that a model may write before it opens its reasoning
_HEADER_STARTS = {START: "header", CHANNEL: "header", END: "answer"}
_HARMONY_SECTIONS = {
    "start": Section(False, {" to=": "header"}, "answer"),
    "header": Section(False, {HARMONY.label: "reasoning", MESSAGE: "answer"}),
    "reasoning": Section(False, _HEADER_STARTS),
    "answer": Section(True, _HEADER_STARTS),
}


def splitter_for(tags: Tags, state: Thinking) -> Splitter:
    first = {Thinking.OFF: "answer", Thinking.OPTIONAL: "start", Thinking.BEGUN: "reasoning"}[state]
    return Splitter(_HARMONY_SECTIONS if tags == HARMONY else _tagged_sections(tags), first)


def _tagged_sections(tags: Tags) -> dict[str, Section]:
    after = [*(f"gap {at}" for at in range(len(tags.gap))), "answer"]
    return {
        "start": Section(False, {blank + tags.open: "reasoning" for blank in _BLANKS}, "answer"),
        "reasoning": Section(False, {tags.close: after[0]}),
        **{after[at]: Section(False, {character: after[at + 1]}, "answer") for at, character in enumerate(tags.gap)},
        "answer": Section(True, {tags.open: "reasoning", tags.close: "answer"} if tags.recurs else {}),
    }
