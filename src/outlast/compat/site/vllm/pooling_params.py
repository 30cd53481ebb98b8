from outlast.compat.stand_ins import PoolingParams
