"""Plugs a function into transformers' attention interface, for the length of a forward pass."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PretrainedConfig

_NAME = "outlast"


class Call(NamedTuple):
    """The arguments of one call of the attention function. The heads are [1, heads, rows, head_dim]."""

    module: Any
    queries: Tensor
    keys: Tensor
    values: Tensor
    mask: Any
    options: dict[str, Any]

    def attend_to_self(self) -> Tensor:
        """The result if each token saw only itself, as [1, rows, heads, head_dim]."""
        return self.values.repeat_interleave(self.queries.shape[1] // self.values.shape[1], 1).transpose(1, 2)


Attend = Callable[[Call], Tensor]
MakeMask = Callable[..., Tensor | None]

_plugged: ContextVar[tuple[Attend, MakeMask]] = ContextVar("plugged")


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    return _plugged.get()[0](Call(module, query, key, value, attention_mask, options)).contiguous(), None


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, lambda **options: _plugged.get()[1](**options))


class Pluggable:
    """A model that was built with eager attention, which `plain` still uses."""

    def __init__(self, module: Any) -> None:
        self.module = module
        held = (getattr(each, "config", None) for each in module.modules())
        self._configs = list({id(each): each for each in held if isinstance(each, PretrainedConfig)}.values())
        self._use(_NAME)

    @torch.no_grad()
    def run(
        self, token_ids: Tensor, positions: Tensor, attend: Attend, make_mask: MakeMask = lambda **options: None
    ) -> Tensor:
        """Returns the logits of rows that are packed as one sequence."""
        plugged = _plugged.set((attend, make_mask))
        try:
            logits: Tensor = self.module(
                input_ids=token_ids[None], position_ids=positions[None], use_cache=False
            ).logits
        finally:
            _plugged.reset(plugged)
        return logits[0]

    @torch.no_grad()
    def plain(self, token_ids: Tensor, **inputs: Tensor) -> Tensor:
        """Returns the logits of one sequence, as the model computes them without Outlast."""
        self._use("eager")
        try:
            logits: Tensor = self.module(input_ids=token_ids[None], use_cache=False, **inputs).logits
        finally:
            self._use(_NAME)
        return logits[0]

    @contextlib.contextmanager
    def watching(
        self, *, on_entry: Callable[[str], None] = lambda name: None, on_exit: Callable[[str, Any], None]
    ) -> Iterator[None]:
        """Reports each submodule's name as it starts, and its name and output as it ends."""
        with contextlib.ExitStack() as hooks:
            for name, part in list(self.module.named_modules())[1:]:
                hooks.enter_context(part.register_forward_pre_hook(lambda *_, name=name: on_entry(name)))
                hooks.enter_context(part.register_forward_hook(lambda *seen, name=name: on_exit(name, seen[-1])))
            yield

    def label(self, name: str) -> str:
        return f"{name} ({type(self.module.get_submodule(name)).__name__})"

    def _use(self, implementation: str) -> None:
        for config in self._configs:
            config._attn_implementation = implementation
