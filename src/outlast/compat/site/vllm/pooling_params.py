from outlast.compat.stand_ins import PoolingParams

__all__ = ["PoolingParams"]
