from outlast.cli.parsing import FlexibleArgumentParser
