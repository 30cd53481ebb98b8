import argparse
import functools
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tqdm import tqdm

from tests.simulator.world import servers_on_one_disk, simulate

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Runs the simulator on a range of seeds.")
    parser.add_argument("seeds", type=int)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--disk", action="store_true", help="three servers in turn, with a prefix cache on disk")
    options = parser.parse_args()
    marks, run = Counter(), functools.partial(simulate, run=servers_on_one_disk) if options.disk else simulate
    with ProcessPoolExecutor() as pool:
        seeds = range(options.first, options.first + options.seeds)
        for reached in tqdm(pool.map(run, seeds, chunksize=100), total=len(seeds), disable=None):
            marks += reached
    print(f"{options.seeds:,} seeds passed. Events reached: {dict(marks.most_common())}")
