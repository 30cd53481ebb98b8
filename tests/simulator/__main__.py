import argparse
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tqdm import tqdm

from tests.simulator import server_kills, world


def simulate(seed):
    """Some seeds also kill whole servers, or run three in turn over one prefix cache on disk."""
    marks = world.simulate(seed)
    if seed % 10 == 0:
        marks += server_kills.simulate(seed)
    if seed % 10 == 5:
        marks += world.simulate(seed, run=world.servers_on_one_disk)
    return marks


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
