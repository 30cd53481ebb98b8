"""The OpenAI and Anthropic APIs without their HTTP layer, so that the server and batch jobs share them."""
