from outlast import PoolerConfig
