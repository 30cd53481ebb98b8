from outlast import AsyncEngineArgs, EngineArgs
