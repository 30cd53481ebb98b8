from outlast.compat.stand_ins import resolve_chat_template

__all__ = ["resolve_chat_template"]
