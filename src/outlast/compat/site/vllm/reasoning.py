from outlast.compat.stand_ins import ReasoningParserManager

__all__ = ["ReasoningParserManager"]
