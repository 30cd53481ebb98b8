"""Decides how a request's tokens become text."""

from outlast.common.rules import Rules
from outlast.inputs.prompts import Prompt
from outlast.inputs.rules import RuleBook, Terms
from outlast.inputs.thinking import CHANNEL, END, HARMONY, MESSAGE, START, Tags, Thinking
from outlast.outputs.choice import Wording
from outlast.outputs.sections import Section, Splitter
from outlast.outputs.text import StopStrings

_BLANKS = ("", " ", "\n", "\n\n")  # that a model may write before it opens its reasoning
_HEADER_STARTS = {START: "header", CHANNEL: "header", END: "answer"}
_HARMONY_SECTIONS = {
    "start": Section(False, {" to=": "header"}, "answer"),
    "header": Section(False, {HARMONY.label: "reasoning", MESSAGE: "answer"}),
    "reasoning": Section(False, _HEADER_STARTS),
    "answer": Section(True, _HEADER_STARTS),
}


def wording_for(prompt: Prompt, terms: Terms, rules: Rules, book: RuleBook) -> Wording:
    params, tokenizer = terms.params, book.tokenizer
    splitter = _splitter(prompt, list(params.stop), rules, book) if params.stop else None
    markers = map(tokenizer.marker_id, tokenizer.thinking_tags.markers if splitter else ())
    is_new_message = prompt.opening is not None and prompt.opening.is_new_message
    is_constrained = rules.grammar is not None and not terms.allows_any_text  # then a first space was asked for
    return Wording(
        params,
        rules,
        tokenizer,
        StopStrings(params.stop or ()),
        terms.shown_token_ids,
        splitter,
        marker_ids=frozenset(token_id for token_id in markers if token_id is not None),
        drops_first_space=is_new_message and book.has_space_prefix and not is_constrained,
    )


def _splitter(prompt: Prompt, stops: list[str], rules: Rules, book: RuleBook) -> Splitter | None:
    tags = book.tokenizer.thinking_tags
    # A grammar has its own say in whether there is reasoning.
    state = prompt.opening.thinking if prompt.opening and not rules.grammar else book.thinking(prompt)
    if prompt.thinking is None and any(tags.close in stop for stop in stops):
        return None  # a caller who gets one text asks for the reasoning alone
    has_markup = state is not Thinking.OFF or (tags is HARMONY and prompt.opening)
    return splitter_for(tags, state) if has_markup else None


def splitter_for(tags: Tags, state: Thinking) -> Splitter:
    first = {Thinking.OFF: "answer", Thinking.OPTIONAL: "start", Thinking.BEGUN: "reasoning"}[state]
    return Splitter(_HARMONY_SECTIONS if tags is HARMONY else _tagged_sections(tags), first)


def _tagged_sections(tags: Tags) -> dict[str, Section]:
    after = [*(f"gap {at}" for at in range(len(tags.gap))), "answer"]
    return {
        "start": Section(False, {blank + tags.open: "reasoning" for blank in _BLANKS}, "answer"),
        "reasoning": Section(False, {tags.close: after[0]}),
        **{after[at]: Section(False, {character: after[at + 1]}, "answer") for at, character in enumerate(tags.gap)},
        "answer": Section(True, {}),
    }
