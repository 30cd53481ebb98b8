import sys

if __name__ == "__main__":
    sys.exit("run-batch is not supported: Outlast has no batch command.")
