import sys

from outlast.__main__ import main

if __name__ == "__main__":
    main(["run-batch", *sys.argv[1:]])
