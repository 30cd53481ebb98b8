"""Triton kernels, each beside the function that launches it.

Triton compiles a kernel anew for each set of constants, and for integers that are 1 or multiples of 16. So the
constants follow from the model alone, or from a few classes of step, and an integer that varies is listed in
`do_not_specialize`. Then the start can compile all that serving will need.
"""
