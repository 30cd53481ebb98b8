from outlast import PromptType, TextPrompt, TokensPrompt
