from outlast.compat.stand_ins import get_tokenizer

__all__ = ["get_tokenizer"]
