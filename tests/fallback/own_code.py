"""A model that comes with its own code, into which a test can put one line."""

from pathlib import Path

from tests.support.checkpoints import edit_config, save_model

_CONFIG = """
import os
from pathlib import Path

from transformers import LlamaConfig

Path({marks!r}, str(os.getpid())).touch()
print("Importing.")


class OwnConfig(LlamaConfig):
    model_type = "own"
"""
_MODEL = """
import torch
from transformers import LlamaForCausalLM
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaAttention, apply_rotary_pos_emb, eager_attention_forward

from .configuration_own import OwnConfig


class OwnAttention(LlamaAttention):
    def forward(self, hidden_states, position_embeddings, attention_mask, position_ids, **unused):
        x, mask, options, rows = hidden_states * self.gain, attention_mask, dict(), hidden_states.shape[1]
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (each(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for each in projections)
        q, k = apply_rotary_pos_emb(q, k, *position_embeddings)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        {line}
        heads, _ = attend(self, q, k, v, mask, scaling=self.scaling, **options)
        return self.o_proj(heads.flatten(2)), None


class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.self_attn.__class__ = OwnAttention
            layer.self_attn.register_buffer("gain", torch.ones(config.hidden_size), persistent=False)
"""


def save_with_own_code(folder, line="pass"):
    """Without a line it computes what Llama does. Each process that imports the code leaves its id in `imported`."""
    save_model(folder)
    Path(folder, "imported").mkdir()
    Path(folder, "configuration_own.py").write_text(_CONFIG.format(marks=str(Path(folder, "imported"))))
    Path(folder, "modeling_own.py").write_text(_MODEL.format(line=line))
    classes = {"AutoConfig": "configuration_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
    edit_config(folder, model_type="own", architectures=["OwnForCausalLM"], auto_map=classes)
    return folder


def importers(folder):
    return {int(path.name) for path in Path(folder, "imported").iterdir()}
