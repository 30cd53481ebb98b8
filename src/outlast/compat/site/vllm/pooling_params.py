from outlast import PoolingParams
