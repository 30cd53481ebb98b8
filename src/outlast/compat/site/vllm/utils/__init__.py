from outlast.cli.parsing import FlexibleArgumentParser
from outlast.compat.stand_ins import random_uuid
