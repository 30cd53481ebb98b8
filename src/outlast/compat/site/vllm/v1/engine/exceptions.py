from outlast import EngineDeadError, EngineGenerateError
