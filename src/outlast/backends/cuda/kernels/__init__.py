"""Triton kernels, each beside the function that launches it.

Triton recompiles a kernel for each set of constants, and for integers that are 1 or multiples of 16. So constants
depend only on the model or on a few classes of step, and an integer that varies is listed in `do_not_specialize`.
Then warm-up can compile everything that serving will need.
"""
