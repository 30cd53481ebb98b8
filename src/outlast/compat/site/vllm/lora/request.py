from outlast import LoRARequest
