from outlast.compat.stand_ins import LoRARequest

__all__ = ["LoRARequest"]
