"""Llama 2 to 3.3, the models that share its architecture, such as SmolLM and Yi, and Mistral."""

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


class Mistral(Llama):
    defaults = {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }

    def slides(self, index: int) -> bool:
        return True
