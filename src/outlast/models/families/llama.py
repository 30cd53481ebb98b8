"""Llama 2 to 3.3, the models that share its architecture, such as SmolLM2 and Yi, and SmolLM3."""

from outlast.backends.protocol import Rotary
from outlast.models.family import Family


class Llama(Family):
    # A vision model's text_config lists only what differs from these.
    defaults = {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    }


class SmolLm3(Family):
    """Some layers have no RoPE (NoPE)."""

    defaults = {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "no_rope_layer_interval": 4,
        "tie_word_embeddings": True,
    }

    def rotary(self, index: int) -> Rotary | None:
        flags = self.config.get("no_rope_layers")  # despite the name, 1 is a layer with RoPE
        has_rope = flags[index] if flags else (index + 1) % self.config.size("no_rope_layer_interval")
        return super().rotary(index) if has_rope else None

    def slides(self, index: int) -> bool:
        return not self.rotary(index)

    def window(self, index: int) -> int:
        return super().window(index) if self.config.get("use_sliding_window") else 0
