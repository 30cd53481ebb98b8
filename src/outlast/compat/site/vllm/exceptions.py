from outlast import InvalidInputError as VLLMValidationError

__all__ = ["VLLMValidationError"]
