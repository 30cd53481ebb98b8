from outlast import LoRARequest

__all__ = ["LoRARequest"]
