from outlast import CompletionOutput, RequestOutput
