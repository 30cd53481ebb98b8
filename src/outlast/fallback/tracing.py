"""Learns a model's shapes from a forward pass without weights, and refuses what paged attention would get wrong."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from outlast.backends.batch import MAX_HEAD_DIM
from outlast.common.ipc.fallback import ModelCode, Trace, TracedAttention
from outlast.fallback.building import UnservableError, blueprint_of
from outlast.fallback.interface import Call, Pluggable
from outlast.fallback.weightless import Weightless
from outlast.models.config import Config
from outlast.models.layers import rotary

_ROWS = 23  # unlike any size in a config
_LONGEST_WINDOW, _CHECKED_POSITIONS = 1 << 20, 1 << 17
_APPLIED_OPTIONS = {"scaling", "softcap", "s_aux", "sliding_window", "is_causal"}
# Models hand these down to every layer, and attention makes no use of them.
_IDLE_OPTIONS = {"position_ids", "position_embeddings", "cache_position", "return_dict"}
_PLAIN_LAYERS = {"attention", "full_attention", "sliding_attention", "mlp", "moe", "dense", "sparse"}
_STATEFUL_LAYERS = {"linear_attention", "mamba", "conv", "recurrent", "hybrid", "hybrid_sliding"}
_LENGTH_KEYS = (
    "max_target_positions",
    "max_position_embeddings",
    "max_seq_len",
    "max_sequence_length",
    "seq_length",
    "model_max_length",
)


def trace(code: ModelCode) -> Trace:
    with blueprint_of(code) as blueprint:
        _check_layer_types(blueprint.config.get_text_config())
        with torch.device("meta"):
            model = Pluggable(blueprint.with_random_weights(torch.float32))
        return _Tracer(model).trace()


def _check_layer_types(config: Any) -> None:
    """No short forward pass could vouch for the other types: sparse attention is dense until a sequence is long."""
    if others := set(getattr(config, "layer_types", None) or ()) - _PLAIN_LAYERS:
        kind = "recurrent or convolution layers" if others & _STATEFUL_LAYERS else "layers of an unknown kind"
        raise UnservableError(f"it has {kind} ({', '.join(sorted(others))})")


class _Tracer:
    def __init__(self, model: Pluggable) -> None:
        self._model, self._mode = model, Weightless(_ROWS, self._refuse_convolution)
        self._running: list[str] = []  # module names, outermost first
        self._calls: list[tuple[list[str], Call]] = []
        self._outputs: dict[str, tuple[Any, int]] = {}  # of the outermost modules, with the largest activation so far
        self._masks: list[tuple[Tensor, Callable[..., Tensor]]] = []
        self._window_of = functools.cache(_window_of)

    def trace(self) -> Trace:
        module, token_ids, positions = self._model.module, torch.full([_ROWS], 5), torch.arange(_ROWS)
        with self._model.watching(on_entry=self._running.append, on_exit=self._on_exit), self._mode:
            logits = self._model.run(token_ids, positions, self._attend, self._make_mask)
        if not self._calls:
            raise UnservableError("its layers do not use transformers' attention interface")
        layers = tuple(self._layer(self._model.label(names[-1]), call) for names, call in self._calls)
        body, *others = {names[0] for names, _ in self._calls}
        output, largest = self._outputs[body]
        if others or not isinstance(output, tuple | Mapping) or output[0].shape[:-1] != (1, _ROWS):
            raise UnservableError("no single module of it returns the hidden states")
        if logits.shape[:-1] != (_ROWS,) or logits.shape[1] > len(module.get_input_embeddings().weight):
            raise UnservableError("its output is not one distribution over its input tokens")
        context_length, limited_by = _context(module.config.get_text_config())
        return Trace(
            layers=layers,
            body=body,
            hidden_size=output[0].shape[-1],
            widest=largest // _ROWS,
            vocab_size=logits.shape[1],
            parameters=sum(each.numel() for each in module.parameters()),
            context_length=context_length,
            limited_by=limited_by,
        )

    def _on_exit(self, name: str, output: Any) -> None:
        self._running.pop()
        if not self._running:
            self._outputs[name] = output, self._mode.largest

    def _refuse_convolution(self) -> None:
        raise UnservableError(f"{self._model.label(self._running[-1])} is part of a recurrent or convolution layer")

    def _attend(self, call: Call) -> Tensor:
        shapes = [each.shape[:3] for each in (call.queries, call.keys, call.values)]
        if any(shape[::2] != (1, _ROWS) for shape in shapes) or shapes[1] != shapes[2]:
            name = self._model.label(self._running[-1])
            raise UnservableError(f"{name} does not have one query, key and value for each token")
        self._calls.append(([*self._running], call))
        return call.attend_to_self()

    def _make_mask(self, *, mask_function: Callable[..., Tensor], **options: Any) -> Tensor:
        self._masks.append((mask := torch.ones(1, 1, _ROWS, _ROWS, dtype=torch.bool).tril(), mask_function))
        return mask

    def _layer(self, name: str, call: Call) -> TracedAttention:
        parts = call.queries, call.keys, call.values
        heads, kv_heads, head_dim = parts[0].shape[1], parts[1].shape[1], max(each.shape[3] for each in parts)
        if head_dim > MAX_HEAD_DIM:
            raise UnservableError(f"{name} has heads of {head_dim} dimensions, and the limit is {MAX_HEAD_DIM}")
        for option in sorted(call.options.keys() - _APPLIED_OPTIONS - _IDLE_OPTIONS):
            if isinstance(value := call.options[option], Tensor) or value:
                raise UnservableError(f"{name} passes {option} to attention, and paged attention does not apply that")
        if (sinks := call.options.get("s_aux")) is not None and not (sinks.is_meta and sinks.numel() == heads):
            raise UnservableError(f"{name} has attention sinks that are not one weight for each head")
        if (window := self._window(call)) is None:
            raise UnservableError(f"{name} is bidirectional or chunked, or has another mask or bias of its own")
        if any(map(self._mode.follows_row_numbers, parts)):
            raise UnservableError(f"{name} depends on positions that do not come from position_ids")
        return TracedAttention(heads, kv_heads, head_dim, window, has_sinks=sinks is not None)

    def _window(self, call: Call) -> int | None:
        """A mask outranks the options, as it does in eager attention."""
        if call.mask is not None:
            rule = next((rule for mask, rule in self._masks if mask is call.mask and not mask._version), None)
            return self._window_of(rule) if rule else None
        if (is_causal := call.options.get("is_causal")) is None:
            is_causal = getattr(call.module, "is_causal", True)
        return call.options.get("sliding_window") or 0 if is_causal else None


def _window_of(sees: Callable[..., Tensor]) -> int | None:
    """Returns the sliding window of one of transformers' mask functions: 0 if it is just causal, None if neither."""
    zero, positions = torch.tensor(0), torch.arange(_LONGEST_WINDOW)
    try:
        window = int(sees(zero, zero, positions, zero).int().argmin())  # the first query that misses the first key
    except IndexError:  # it looks at the tokens themselves
        return None
    keys = positions[: 3 * window + 2 if window else _CHECKED_POSITIONS]
    for query in keys[[0, 1, window, window + 1, len(keys) // 2, -1]]:
        expected = (keys <= query) & (query - keys < (window or len(keys)))
        if not (sees(zero, zero, query, keys) == expected).all():
            return None
    return window


def _context(config: Any) -> tuple[int, str]:
    """Returns the context length, and the reason if it cannot be exceeded."""
    stated = next((length for key in _LENGTH_KEYS if (length := getattr(config, key, None))), 2048)
    if not (rope := getattr(config, "rope_parameters", None)):
        return stated, "the model has no positions beyond that"
    lengths = []
    for each in [value for value in rope.values() if isinstance(value, Mapping)] or [rope]:
        kind = each.get("rope_type") or each.get("type") or ""
        if kind == "longrope" or "dynamic" in kind:
            original = each.get("original_max_position_embeddings", stated) if kind == "longrope" else stated
            return original, f"beyond that, its {kind} RoPE would depend on the longest sequence in the batch"
        lengths.append(rotary.context_length(Config({"max_position_embeddings": stated, "rope_scaling": each})))
    return max(lengths), ""
