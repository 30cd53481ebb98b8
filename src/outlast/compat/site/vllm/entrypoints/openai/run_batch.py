import sys

from outlast.cli.main import main

if __name__ == "__main__":
    main(["run-batch", *sys.argv[1:]])
