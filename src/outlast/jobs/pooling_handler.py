"""Answers the rows of a corpus, for a model that embeds, classifies or scores."""

from typing import Any

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.logs import logger
from outlast.engine.core import Engine
from outlast.frontend.pooling.outputs import PoolingRequestOutput
from outlast.frontend.pooling.params import PoolingParams
from outlast.frontend.request import Prompt
from outlast.jobs.answer import Answer
from outlast.jobs.dataset import POOLED_COLUMNS, Dataset
from outlast.jobs.options import BatchOptions
from outlast.jobs.readers.row import Row, plain_name


class PoolingHandler:
    def __init__(self, engine: Engine, dataset: Dataset, options: BatchOptions) -> None:
        assert engine.settings.pooling
        self._engine, self._pooling, self._layout = engine, engine.settings.pooling, dataset.layout
        self._params, self._template = PoolingParams(**options.pooling()), options.chat_template
        self._names = {name: dataset.free_name(name) for name in POOLED_COLUMNS}
        self._share, self._columns = engine.processor.new_share(), _text_columns(dataset, engine.settings.tasks)
        if engine.settings.tasks == ("classify", "score") and len(self._columns) == 1 and not options.prompt_column:
            raise InvalidInputError(
                "A reranker needs the columns text_1 and text_2, or query beside a text, and the file has no such "
                "pair. Name the text's column with --prompt-column. Without a query, each text is then scored alone.",
                "prompt_column",
            )
        if options.chat_template and len(self._columns) == 1:
            raise InvalidInputError("chat_template applies to a reranker's pairs of texts.", "chat_template")
        engine.processor.prepare_pooling(self._pooling.task, [], self._params)  # a bad flag fails the start
        logger.info("The model reads each row's %s.", " and ".join(self._columns))

    async def answer(self, row: Row, seed: int) -> Answer:
        prompts, processor = [self._prompt(row, column) for column in self._columns], self._engine.processor
        if len(prompts) == 1:
            requests = processor.prepare_pooling(self._pooling.task, prompts, self._params, self._columns[0])
            outputs = await self._engine.pool(requests)
            added = self._result(outputs[0])
        else:
            fields = self._columns[0], self._columns[1]
            scoring = processor.prepare_scores(prompts[:1], prompts[1:], self._params, self._template, fields=fields)
            outputs = await self._engine.pool(scoring.requests)
            added = {"score": scoring.scores(outputs)[0].outputs.data.item()}
        added["prompt_tokens"] = tokens = sum(len(output.prompt_token_ids) for output in outputs)
        line = row.line_with({self._names[name]: value for name, value in added.items()})
        return Answer(line, None, tokens, sum(output.num_cached_tokens for output in outputs))

    def failure(self, row: Row, seed: int, message: str) -> Answer:
        return Answer(row.line_with({self._names["error"]: message}), message)

    def _prompt(self, row: Row, column: str) -> Prompt:
        if (text := self._layout.get(row, column)) is None:
            raise InvalidInputError(f"The row has nothing in {column!r}.")
        return Prompt(checks.text(column, text), request_id=row.place, share=self._share)

    def _result(self, output: PoolingRequestOutput) -> dict[str, Any]:
        values = output.outputs.data
        if self._pooling.task == "embed":
            return {"embedding": values.tolist()}
        return {"label": self._pooling.labels[values.argmax()], "probs": values.tolist()}


def _text_columns(dataset: Dataset, tasks: tuple[str, ...]) -> list[str]:
    """Chooses one column, or a query's and a document's. Every row has the same, so all vectors are of one kind."""
    present = dataset.layout.columns
    text = next((name for name in dataset.wanted if plain_name(name) in present), dataset.wanted[0])
    if "score" in tasks and text == "text_2" and "text_1" in present:
        return ["text_1", text]
    if "score" in tasks and "embed" not in tasks and text != "query" and "query" in present:
        return ["query", text]
    return [text]
