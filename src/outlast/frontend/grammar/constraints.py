"""Decides how a request's constraint and tools are enforced: by a grammar, and by validating what that cannot hold."""

import dataclasses
import functools
import json
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from outlast.common.errors import InvalidInputError
from outlast.common.logs import logger
from outlast.frontend.grammar import lark
from outlast.frontend.grammar.grammars import Grammars
from outlast.frontend.grammar.structural_tag import TagGrammar
from outlast.frontend.outputs.validation import TagRules, Validation
from outlast.frontend.replies.reply import ReplyFormat
from outlast.frontend.replies.tools import ToolUse
from outlast.frontend.structured import StructuredOutputsParams
from outlast.frontend.tokenization.tokenizer import Tokenizer

_ALL_SCHEMAS_S = 10  # for one request, which may have thousands


class Enforcement(NamedTuple):
    lark: str | None = None  # checked, and for what follows the reasoning
    validation: Validation | None = None
    reply: ReplyFormat | None = None  # whose tools have the schemas that the grammar was made from
    marker_ids: frozenset[int] = frozenset()  # the control tokens that belong to the answer's text
    may_open_with_newline: bool = False  # as a part of the answer's format


class Enforcer:
    """Serves one request. With `only_known`, its methods raise `UncheckedGrammar` rather than block."""

    def __init__(
        self,
        grammars: Grammars,
        tokenizer: Tokenizer,
        defaults: Mapping[str, Any],
        tenant: int = 0,
        *,
        only_known: bool = False,
    ) -> None:
        self._grammars, self._tokenizer, self._defaults = grammars, tokenizer, defaults
        self._tenant, self._only_known = tenant, only_known
        self._deadline = time.monotonic() + _ALL_SCHEMAS_S

    def of_answer(self, constraint: StructuredOutputsParams, field: str) -> Enforcement:
        constraint = dataclasses.replace(constraint, **self._defaults) if self._defaults else constraint
        if constraint.structural_tag is not None:
            return self._of_structural_tag(constraint, field)
        validated, may_open_with_newline = None, True
        if constraint.grammar is not None:
            source = constraint.grammar
        elif constraint.regex is not None:
            source = f"start: {lark.regex(constraint.regex)}"
        elif constraint.choice is not None:
            source = f"start: CHOICE\nCHOICE: {lark.one_of(map(lark.literal, constraint.choice))}"
            may_open_with_newline = any(each.startswith("\n") for each in constraint.choice)
        else:
            schema = {"type": "object"} if constraint.json is None else constraint.json
            value, validated = self._json_value(schema, constraint, _layout(constraint), field)
            source, may_open_with_newline = f"start: {value}", False
        validation = Validation(answer=validated) if validated else None
        return Enforcement(self._checked(source, field), validation, may_open_with_newline=may_open_with_newline)

    def with_calls(self, answer: Enforcement, reply: ReplyFormat) -> Enforcement:
        """Adds the reply's tools. One whose schema cannot be enforced fails only a reply that calls it."""
        if not (reply.tool_use and reply.tool_use.is_enforced):
            return self._with_grammar(answer, reply)
        use, validated = self._fitted(reply.tool_use)
        try:
            enforced = self._with_grammar(answer, replace(reply, tool_use=use))
        except InvalidInputError:
            use = self._without_slow_tools(use)
            enforced = self._with_grammar(answer, replace(reply, tool_use=use))
        for problem in (problems := use.enforced_problems()).values():
            _warn_of_tool(problem)
        if not (validated or problems):
            return enforced
        validation = replace(answer.validation or Validation(), arguments=validated, refused_tools=problems)
        return enforced._replace(validation=validation)

    def _with_grammar(self, answer: Enforcement, reply: ReplyFormat) -> Enforcement:
        source = reply.grammar(self._tokenizer, answer.lark)
        return answer._replace(lark=self._checked(source, "tools") if source else answer.lark, reply=reply)

    def _without_slow_tools(self, use: ToolUse) -> ToolUse:
        """Marks the tools that are too complex by themselves, though fitting, which has more time, took them."""
        tools = dict(use.tools)
        for name, schema in use.enforced_schemas().items():
            self._check_deadline("tools")
            try:
                self._checked(f"start: {lark.json_value(schema or {}, lark.ON_ONE_LINE)}", "tools")
            except InvalidInputError:
                tools[name] = tools[name].unusable("they are too complex to compile in time")
        return dataclasses.replace(use, tools=tools)

    def _fitted(self, use: ToolUse) -> tuple[ToolUse, dict[str, str]]:
        """Returns the tools as a grammar can hold them, and the schemas to validate their calls against."""
        tools, validated = dict(use.tools), {}
        closes_objects = bool(self._defaults.get("disable_additional_properties"))
        for name, schema in use.enforced_schemas().items():
            if schema is None or tools[name].problem:
                continue
            self._check_deadline("tools")
            fit = self._grammars.fit(schema, closes_objects, self._tenant, only_known=self._only_known)
            if error := fit.get("error"):
                tools[name] = tools[name].unusable(error)
                continue
            tools[name] = dataclasses.replace(tools[name], schema={"type": "object"} | json.loads(fit["enforced"]))
            if "validated" in fit:
                validated[name] = fit["validated"]
        return dataclasses.replace(use, tools=tools), validated

    def _of_structural_tag(self, constraint: StructuredOutputsParams, field: str) -> Enforcement:
        def json_value(schema: Any, most_spaces: int | None) -> tuple[str, str | None]:
            return self._json_value(schema, constraint, _layout(constraint, most_spaces), field)

        def written(*, as_text: bool) -> TagGrammar:
            return TagGrammar(
                tag, self._tokenizer.markers, json_value, lambda each: self._checked(each, field), as_text
            )

        assert constraint.structural_tag
        try:
            tag = json.loads(constraint.structural_tag)
            grammar, validation = written(as_text=False), None
            if grammar.captures:
                spelled = written(as_text=True)
                validation = Validation(tags=TagRules(self._checked(spelled.lark, field), tuple(spelled.captures)))
        except RecursionError:
            raise InvalidInputError(f"{field} is nested too deeply.", field) from None
        except InvalidInputError as error:
            raise error if error.parameter == field else InvalidInputError(f"{field}: {error}", field) from None
        checked, marker_ids = self._checked(grammar.lark, field), frozenset(grammar.marker_ids)
        return Enforcement(checked, validation, marker_ids=marker_ids, may_open_with_newline=True)

    def _json_value(
        self, schema: Any, constraint: StructuredOutputsParams, layout: dict[str, Any], field: str
    ) -> tuple[str, str | None]:
        """Returns a schema's Lark expression, and the schema to validate against if the expression allows more."""
        self._check_deadline(field)
        closes_objects = constraint.disable_additional_properties
        fit = self._grammars.fit(schema, closes_objects, self._tenant, only_known=self._only_known)
        if error := fit.get("error"):
            raise InvalidInputError(f"{field} cannot be enforced: {error}.", field)
        return lark.json_value(json.loads(fit["enforced"]), layout), fit.get("validated")

    def _checked(self, source: str, field: str) -> str:
        return self._grammars.check(source, field, self._tenant, only_known=self._only_known)

    def _check_deadline(self, field: str) -> None:
        if time.monotonic() > self._deadline:
            message = f"{field} cannot be enforced: its schemas take more than {_ALL_SCHEMAS_S} s to compile."
            raise InvalidInputError(message, field)


@functools.lru_cache(256)  # an agent sends the same tools on every turn
def _warn_of_tool(problem: str) -> None:
    logger.warning("%s A reply that calls it will fail.", problem)


def _layout(constraint: StructuredOutputsParams, most_spaces: int | None = None) -> dict[str, Any]:
    if constraint.disable_any_whitespace or most_spaces == 0:
        return lark.NO_WHITESPACE
    if pattern := constraint.whitespace_pattern or (most_spaces and rf"[ \t\r\n]{{1,{most_spaces}}}"):
        return {"whitespace_pattern": pattern}
    return lark.SOME_WHITESPACE
