"""Checks, on a model's real weights, that packing and paging its tokens leaves its answers as they are."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from outlast.backends.batch import Batch
from outlast.backends.torch.backend import TorchBackend
from outlast.common.cache_geometry import blocks_for
from outlast.common.ipc.messages import BLOCK_TOKENS
from outlast.fallback.building import UnservableError
from outlast.fallback.interface import Call, Pluggable
from outlast.models.traced import TracedDecoder

# For the relative error of a typical row. The worst row is not used, since a near tie in a router can go either way.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.1}
# Eager attention rounds its scores to 16 bits, and paged attention does not. GPT-2 in bfloat16 is 0.1 apart.
_PAGED_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.25}
_ROWS, _COPIES, _LENGTH = 9, 48, 20


class SelfCheck:
    def __init__(
        self, model: Pluggable, decoder: TracedDecoder, max_model_len: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._model, self._decoder, self._max_model_len = model, decoder, max_model_len
        self._dtype, self._device, self._random = dtype, device, np.random.default_rng(0)

    def run(self, backend: TorchBackend) -> None:
        """The backend must have no KV cache yet, and is of no use afterwards."""
        sequences = self._tokens(2, min(_LENGTH, self._max_model_len))
        expected = torch.stack([self._model.plain(each) for each in sequences]).float()
        if not expected.softmax(-1).isfinite().all():
            raise UnservableError("its output is NaN or infinite, so its weights are damaged or overflow this dtype")
        self._check_positions_start_at_zero(sequences[0], expected[0])
        self._check_only_attention_mixes_tokens()
        self._check_rows_ignore_their_batch()
        errors = _errors(_centered(self._paged_logits(backend, sequences.cpu().numpy())), _centered(expected))
        if not (error := errors.median()) <= _PAGED_TOLERANCES[self._dtype]:
            raise UnservableError(
                f"with paged attention its logits are {error:.1%} off those of its own forward pass, so it treats "
                "positions or attention in a way of its own"
                + ", or needs dtype='float32'"
                * (self._dtype != torch.float32)
            )

    def _tokens(self, *shape: int) -> Tensor:
        return torch.tensor(self._random.integers(self._decoder.vocab_size, size=shape), device=self._device)

    def _check_positions_start_at_zero(self, tokens: Tensor, expected: Tensor) -> None:
        """Both passes round alike, so the strictest tolerance holds in any dtype."""
        logits = self._model.plain(tokens, position_ids=torch.arange(len(tokens), device=self._device)[None])
        if not _errors(_centered(logits), _centered(expected)).median() <= _TOLERANCES[torch.float32]:
            raise UnservableError("it does not number its positions from zero")

    def _check_only_attention_mixes_tokens(self) -> None:
        """Makes one token's embedding NaN and turns attention off. However weak a leak is, the NaN then spreads."""
        poisoned = _ROWS // 2

        def poison(module: Any, inputs: Any, embeddings: Tensor) -> None:
            embeddings[..., poisoned, :] = torch.nan

        def look(name: str, output: Any) -> None:
            output = output[0] if isinstance(output, tuple) and output else output
            if isinstance(output, Tensor) and output.ndim == 3 and output.shape[:2] == (1, _ROWS):
                is_reached = output[0].isnan().any(-1)
                if is_reached.sum() > is_reached[poisoned]:
                    raise UnservableError(f"{self._model.label(name)} mixes tokens outside the attention interface")

        def attend(call: Call) -> Tensor:
            return call.attend_to_self() + 0 * (call.queries.mean((1, 3)) + call.keys.mean((1, 3)))[..., None, None]

        positions = torch.arange(_ROWS, device=self._device) % self._max_model_len
        with (
            self._model.module.get_input_embeddings().register_forward_hook(poison),
            self._model.watching(on_exit=look),
        ):
            self._model.run(self._tokens(_ROWS), positions, lambda call: attend(call).to(call.values.dtype))

    def _check_rows_ignore_their_batch(self) -> None:
        """With attention off, a row must give the same results among other rows, in another place of the batch."""
        tokens, step = self._tokens(_ROWS), min(self._max_model_len // 4, 512) // _ROWS
        positions = step * torch.arange(_ROWS, device=self._device)
        # Copies of one row would overfill an expert of limited capacity, and the last position would rescale RoPE.
        order = [*reversed(range(_ROWS)), *[0] * (_COPIES + 1)]
        crowd_positions = positions[order]
        crowd_positions[-1] = self._max_model_len - 1
        pairs = zip(self._results(tokens, positions), self._results(tokens[order], crowd_positions), strict=True)
        for alone, crowd in pairs:
            moved, copies = crowd[:_ROWS].flip(0), crowd[_ROWS:-1]
            error = torch.maximum(_errors(moved, alone).median(), _errors(copies, copies[:1]).quantile(0.75))
            if not error <= _TOLERANCES[self._dtype]:
                raise UnservableError(
                    "a token's result depends on the rest of its batch, through its positions, RoPE or routing"
                )

    def _results(self, tokens: Tensor, positions: Tensor) -> list[Tensor]:
        """Returns each layer's queries and keys, and the logits, as [rows, width]."""
        results: list[Tensor] = []

        def attend(call: Call) -> Tensor:
            results.extend(each[0].transpose(0, 1).flatten(1) for each in (call.queries, call.keys))
            return call.attend_to_self()

        logits = self._model.run(tokens, positions, attend)
        return [*results, _centered(logits)]

    def _paged_logits(self, backend: TorchBackend, sequences: Any) -> Tensor:
        """Runs two sequences together: a prefill in two uneven chunks, and one decode step."""
        decoder, groups, length = self._decoder, self._decoder.cache_layout.groups, sequences.shape[1]
        tables = np.arange(2 * len(groups) * blocks_for(length)).reshape(len(groups), 2, -1)
        backend.allocate_cache(groups, tables.size)
        most = 2 * length
        batch = Batch(
            max_rows=most, max_sequences=2, max_blocks=tables.shape[2], max_logit_rows=most, groups=len(groups)
        )
        batch.block_tables[:], batch.logit_rows[:] = tables, range(most)
        step = backend.record(lambda ops: decoder.logits(ops, decoder.hidden_states(ops, batch), batch))
        logits = torch.empty(2, length, decoder.vocab_size, device=self._device)
        starts = np.zeros(2, int)
        for ends in np.array([[length // 3, length // 5], [length - 1] * 2, [length] * 2]):
            if (ends <= starts).any():
                continue
            owners, positions = np.repeat([0, 1], ends - starts), np.concatenate([*map(np.arange, starts, ends)])
            rows, (blocks, offsets) = len(owners), np.divmod(positions, BLOCK_TOKENS)
            batch.token_ids[:rows], batch.positions[:rows] = sequences[owners, positions], positions
            batch.row_starts[1:], batch.context_lengths[:] = np.cumsum(ends - starts), ends
            batch.slots[:, :rows] = tables[:, owners, blocks] * BLOCK_TOKENS + offsets
            step.run(rows)
            logits[owners.tolist(), positions.tolist()], starts = step.output.float(), ends
        return logits


def _centered(logits: Tensor) -> Tensor:
    """Removes what has no effect on sampling: a row's offset, and how far below the rest a banned token is."""
    logits = logits.float()
    logits = logits.maximum(logits.amax(-1, keepdim=True) - 100)
    return logits - logits.mean(-1, keepdim=True)


def _errors(got: Tensor, expected: Tensor) -> Tensor:
    """The relative error of each row."""
    distances, sizes = (torch.linalg.vector_norm(each, dim=-1) for each in (got.float() - expected, expected.float()))
    errors: Tensor = distances / sizes.clamp(min=1e-20)
    return errors
