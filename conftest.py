"""Runs before anything imports Triton, which reads TRITON_INTERPRET once."""

import os
import sys

if "--gpu" in sys.argv:
    os.environ["OUTLAST_TEST_GPU"] = "1"  # xdist's workers inherit the environment, and not the arguments
if "OUTLAST_TEST_GPU" not in os.environ:
    os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run tests/cuda on a real GPU, and not in the interpreter")
