"""The Mamba-2 layer, which Granite 4 and Nemotron-H share."""

from outlast.models.loading.gguf.tensors import Tensors

_MODULES = {"ssm_in": "in_proj", "ssm_conv1d": "conv1d", "ssm_norm": "norm", "ssm_out": "out_proj"}
_VECTORS = {"ssm_dt.bias": "dt_bias", "ssm_a": "A_log", "ssm_d": "D"}


def name_mamba(tensors: Tensors, old: str, new: str) -> None:
    tensors.flatten(f"{old}ssm_norm.weight")  # the file has a row for each group
    tensors.rename(_MODULES, old, new)
    for stored, name in _VECTORS.items():
        tensors.move(old + stored, new + name)
    tensors.undo(f"{new}A_log", is_negative_exp=True)
