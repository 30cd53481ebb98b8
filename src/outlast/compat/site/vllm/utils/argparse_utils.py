from outlast.cli.parsing import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser"]
