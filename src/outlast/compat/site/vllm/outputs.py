from outlast import CompletionOutput, RequestOutput

__all__ = ["CompletionOutput", "RequestOutput"]
