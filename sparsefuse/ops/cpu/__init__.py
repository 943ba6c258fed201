"""CPU kernels, in Numba. Each launcher fills the outputs of the op of the same name one folder up.

No result depends on the number of threads: tasks are cut by the sizes alone, and partial sums are added in order.
"""
