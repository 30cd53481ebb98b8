"""A process that keeps a one-machine Ray cluster on loopback until its input closes.

Its arguments are the cluster's CPUs and a folder of its own. It prints the cluster's address.
"""

import logging
import os
import shutil
import sys
from pathlib import Path

_OBJECT_STORE_BYTES = 512 << 20  # prompts and answers are all that passes through it


def main() -> None:
    cpus, folder = int(sys.argv[1]), Path(sys.argv[2])
    # Even with usage reports off, Ray asks three clouds' metadata services where it is, unless it finds this file.
    os.environ["HOME"] = str(folder)
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    with open(os.dup(1), "w") as answer:
        os.dup2(2, 1)
        import ray

        ray.init(
            address="local",
            num_cpus=cpus,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=str(folder),
        )
        print(ray.get_runtime_context().gcs_address, file=answer, flush=True)
    sys.stdin.read()
    ray.shutdown()


if __name__ == "__main__":
    try:
        main()
    finally:
        shutil.rmtree(sys.argv[2], ignore_errors=True)
