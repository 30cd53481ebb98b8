"""What the engine and the worker share: parameters, errors, messages and facts about the machine."""
