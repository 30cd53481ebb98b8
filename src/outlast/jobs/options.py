"""A job's own options, beside the engine's. Each field is also a flag."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from outlast.api.options import count, option, with_vllm_flags
from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.frontend.structured import StructuredOutputsParams
from outlast.jobs.readers.row import plain_name
from outlast.protocols.options import RouteOptions


@dataclass
class SamplingOptions:
    """Sampling parameters for rows that do not set their own."""

    max_tokens: int | None = option(None, count, "The longest answer. Default: to the end of the context.")
    min_tokens: int | None = option(None, count, "The shortest answer.")
    temperature: float | None = option(None, float, "0 is greedy. Default, as for all sampling: the model's.")
    top_p: float | None = option(None, float, "Sample from the likeliest tokens with this total probability.")
    top_k: int | None = option(None, int, "Sample from this many of the likeliest tokens.")
    min_p: float | None = option(None, float, "Sample from tokens with this share of the top token's probability.")
    repetition_penalty: float | None = option(None, float, "Above 1, discourages the tokens seen so far.")
    presence_penalty: float | None = option(None, float, "From -2 to 2.")
    frequency_penalty: float | None = option(None, float, "From -2 to 2.")
    n: int | None = option(None, int, "Answers for each row.")
    stop: list[str] | None = option(None, str, "Ends an answer. May be given several times.", action="append")
    ignore_eos: bool | None = option(None, bool, "Keep generating after the EOS token.")
    truncate_prompt_tokens: int | None = option(None, int, "Cut a longer input to this many tokens. -1: the limit.")
    structured_outputs: Any = option(
        None, json.loads, 'What each answer must be: {"json": SCHEMA}, {"choice": [...]}, ...'
    )

    def sampling(self) -> dict[str, Any]:
        given = {field.name: getattr(self, field.name) for field in dataclasses.fields(SamplingOptions)}
        if self.structured_outputs is not None:
            constraint = StructuredOutputsParams.of("structured_outputs", self.structured_outputs)
            given["structured_outputs"] = constraint.fields_set()
        return {name: value for name, value in given.items() if value is not None}


@dataclass
@with_vllm_flags(
    ignored="host= max_inflight= output_tmp_dir= port= url=",
    refused={
        "adapters in a batch": "lora_modules=...",
        "count of cached tokens in a batch, since a resumed run would not repeat it": "enable_prompt_tokens_details",
        "routes to call during a batch": "enable_metrics enable_tokenizer_info_endpoint",
    },
)
class BatchOptions(SamplingOptions, RouteOptions):
    input_format: str | None = option(None, str, "json, jsonl, csv, tsv, xlsx, parquet or txt. Default: the suffix.")
    encoding: str | None = option(None, str, "The input's encoding, such as cp1252. Default: UTF-8 or UTF-16.")
    quoted_cells: bool | None = option(None, bool, "Whether quotes enclose cells. Default: as a TSV shows, or yes.")
    sheet: str | None = option(None, str, "A workbook's sheet. Default: the one that has prompts.")
    prompt_column: str | None = option(None, str, "Holds the prompt or the messages. Default: a usual name for them.")
    ignore_columns: list[str] | None = option(None, str, "Columns that are only data, such as system.", nargs="+")
    raw_prompts: bool = option(False, bool, "Give prompts to the model as they are, and not as a user's message.")
    system_prompt: str | None = option(None, str, "Opens each conversation that has no system message.")
    dimensions: int | None = option(None, count, "Cut each embedding to its first numbers.")
    prompt_name: str | None = option(None, str, "Which of an embedder's prompts goes before each text.")
    row_sampling: bool = option(True, bool, "Let columns such as temperature and seed set their row's sampling.")
    retry_errors: bool = option(False, bool, "Run the rows that failed again.")
    overwrite: bool = option(False, bool, "Discard the output, and start from the first row.")
    progress: bool = option(True, bool, "Show a bar on a terminal, or else log a line every 10 s.")

    def pooling(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in ("truncate_prompt_tokens", "dimensions", "prompt_name")}
        return {name: value for name, value in given.items() if value is not None}

    def check_for_model(self, *, pools: bool) -> None:
        """Refuses the options that only the other kind of model has."""
        of_prompts = [*self.sampling(), *(name for name in ("system_prompt", "raw_prompts") if getattr(self, name))]
        own, others = (self.pooling(), of_prompts) if pools else (of_prompts, self.pooling())
        for name in (name for name in others if name not in own):
            raise InvalidInputError(f"{name} applies to a model that {'generates' if pools else 'embeds'} text.", name)

    def ignored(self) -> set[str]:
        names = checks.listed("ignore_columns", self.ignore_columns or [])
        return {plain_name(checks.text("ignore_columns", name)) for name in names}

    def given_route_options(self) -> list[str]:
        """Names the options that are set and that apply to OpenAI's batch format alone."""
        fields = [each for each in dataclasses.fields(RouteOptions) if each.repr and each.name != "chat_template"]
        return [each.name for each in fields if getattr(self, each.name) != each.default]
