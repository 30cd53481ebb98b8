from outlast.compat.stand_ins import get_tokenizer
