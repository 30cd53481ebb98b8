import argparse
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tqdm import tqdm

from tests.simulator.world import simulate

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Runs the simulator on a range of seeds.")
    parser.add_argument("seeds", type=int)
    parser.add_argument("--first", type=int, default=0)
    options = parser.parse_args()
    marks = Counter()
    with ProcessPoolExecutor() as pool:
        seeds = range(options.first, options.first + options.seeds)
        for reached in tqdm(pool.map(simulate, seeds, chunksize=100), total=len(seeds), disable=None):
            marks += reached
    print(f"{options.seeds:,} seeds passed. Events reached: {dict(marks.most_common())}")
