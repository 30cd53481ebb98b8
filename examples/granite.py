"""IBM's Granite 3 as a family of your own: Llama with four multipliers.

    outlast serve MODEL --model-family examples/granite.py:Granite

An installed package can register it for every checkpoint of its model_type instead, in its pyproject.toml:

    [project.entry-points."outlast.families"]
    granite = "my_package.granite:Granite"
"""

from dataclasses import replace

from outlast.models import Attention, Decoder, Family, Norm


class Granite(Family):
    defaults = {"embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1}

    def describe(self) -> Decoder:
        decoder, number = super().describe(), self.config.number
        final_weight = replace(decoder.final_norm.weight, times=1 / number("logits_scaling"))
        return replace(
            decoder,
            # Only norms read the residual, so shrinking each update equals enlarging the embedding.
            embedding_scale=number("embedding_multiplier") / number("residual_multiplier"),
            final_norm=replace(decoder.final_norm, weight=final_weight),
        )

    def norm(self, name: str, size: int | None = None) -> Norm:
        norm = super().norm(name, size)
        return replace(norm, eps=norm.eps / self.config.number("residual_multiplier") ** 2)

    def attention(self, name: str, index: int) -> Attention:
        return replace(super().attention(name, index), scale=self.config.number("attention_multiplier"))
