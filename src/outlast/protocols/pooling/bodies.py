"""The request bodies of the pooling routes. Null means unset, and `PoolingParams` checks the ranges."""

from typing import Any, Literal, TypeAlias

from pydantic import AliasChoices, Field

from outlast.protocols.schemas import ListOf, ModelBody, TokenIds

Texts: TypeAlias = str | ListOf[str]


class PoolingFields(ModelBody):
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    use_activation: bool | None = Field(None, validation_alias=AliasChoices("use_activation", "activation"))
    add_special_tokens: bool | None = None
    padding: Literal["do_not_pad"] | None = None
    priority: int | None = None
    request_id: str | None = None
    cache_salt: str | None = None


class InputBody(PoolingFields):
    input: str | TokenIds | ListOf[str] | ListOf[TokenIds] | None = None
    prompt_name: str | None = None


class EmbeddingBody(InputBody):
    dimensions: int | None = None
    normalize: bool | None = None
    encoding_format: Literal["float", "base64"] | None = None
    embed_dtype: Literal["float32", "float16"] | None = None
    endianness: Literal["native", "little", "big"] | None = None


class PairFields(PoolingFields):
    instruction: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None


class ScoreBody(PairFields):
    text_1: Texts = Field(validation_alias=AliasChoices("text_1", "queries", "data_1"))
    text_2: Texts = Field(validation_alias=AliasChoices("text_2", "documents", "items", "data_2"))


class RerankBody(PairFields):
    query: str
    documents: str | ListOf[str | dict[str, Any]]  # objects with a `text` are Cohere's and Jina's form
    top_n: int | None = None
    return_documents: bool | None = None
