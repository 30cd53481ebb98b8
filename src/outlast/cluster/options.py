"""The flags that move a command's work to replicas."""

import importlib.util
from dataclasses import dataclass

from outlast.api.options import option
from outlast.common import checks
from outlast.common.errors import InvalidInputError


@dataclass
class ClusterOptions:
    replicas: int | None = option(None, int, "Run this many copies of the model on Ray. Needs the `ray` extra.")
    ray_address: str | None = option(None, str, "A running Ray cluster: auto or HOST:PORT. Default: start one here.")

    def __post_init__(self) -> None:
        if self.replicas is None:
            if self.ray_address is not None:
                raise InvalidInputError("--ray-address needs --replicas.", "ray_address")
            return
        checks.integer("replicas", self.replicas, 1, 4096)
        if "://" in (self.ray_address or ""):
            checks.refuse("ray_address", "auto or HOST:PORT, on one of the cluster's machines", self.ray_address)
        if not importlib.util.find_spec("ray"):
            raise InvalidInputError("--replicas needs Ray: install Outlast's `ray` extra.", "replicas")
