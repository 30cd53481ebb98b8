"""Checks that a draft model's token ids mean what the target's do."""

from pathlib import Path

from outlast.common.errors import InvalidInputError
from outlast.frontend.hub.repository import Repository
from outlast.frontend.tokenization.tokenizer import Tokenizer


def check_draft_vocabulary(target: Tokenizer, path: Path, origin: Repository) -> None:
    """Added tokens may differ, as they do within a series of models: each costs only a rejected draft."""
    draft = Tokenizer(path, origin=origin)
    added = {token_id for each in (target, draft) for token_id in each.public.added_tokens_decoder}
    for token_id in range(min(target.size, draft.size)):
        if target.piece(token_id) != draft.piece(token_id) and token_id not in added:
            raise InvalidInputError(
                f"The draft model {origin.name} has another vocabulary: its token {token_id} is "
                f"{draft.piece(token_id)!r}, and the model's is {target.piece(token_id)!r}. Take a smaller model "
                "of the same series.",
                "draft_model",
            )
