"""What a model would take of a device's memory."""

from msgspec import Struct


class Footprint(Struct, frozen=True):
    device: str  # cpu or cuda
    device_bytes: int  # what the model was allowed to take
    fixed_bytes: int  # the weights, a step's buffers and any draft model
    kv_bytes: int = 0
    state_bytes: int = 0
    least_cache_bytes: int = 0  # of those two together, below which the model is of little use

    @property
    def cache_bytes(self) -> int:
        return self.kv_bytes + self.state_bytes

    @property
    def total_bytes(self) -> int:
        return self.fixed_bytes + self.cache_bytes
