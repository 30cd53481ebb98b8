"""Small bugs to plant in a model's description, which a comparison with transformers must find."""

import dataclasses
from pathlib import Path

from outlast.models import Norm
from outlast.models.families import built_in_path

_FAMILY = """
import pkgutil, runpy
from dataclasses import replace

planted = runpy.run_path({here!r})

class Planted(pkgutil.resolve_name({family!r})):
    def describe(self):
        model, plant, bug = super().describe(), planted["plant"], planted[{bug!r}]
        return replace(model, tower=plant(bug, model.tower)) if model.tower else plant(bug, model)
"""


def wrong_epsilon(part):
    """Swaps the two usual values of epsilon."""
    return dataclasses.replace(part, eps=1e-6 if part.eps == 1e-5 else 1e-5) if isinstance(part, Norm) else None


def wrong_gelu(part):
    return {"gelu": "gelu_tanh", "gelu_tanh": "gelu"}.get(part) if isinstance(part, str) else None


def plant(bug, part):
    """Returns a copy of `part`, with the bug wherever it applies."""
    if planted := bug(part):
        return planted
    if type(part) in (tuple, list):
        return type(part)(plant(bug, each) for each in part)
    if dataclasses.is_dataclass(part):
        fields = {field.name: plant(bug, getattr(part, field.name)) for field in dataclasses.fields(part)}
        return dataclasses.replace(part, **fields)
    return part


def family_with(bug, model_type, folder):
    """Writes a family with the bug, for `model_family`. A vision model gets it in its vision encoder alone."""
    path = Path(folder, f"{bug.__name__}.py")
    path.write_text(_FAMILY.format(here=__file__, family=built_in_path(model_type), bug=bug.__name__))
    return f"{path}:Planted"
