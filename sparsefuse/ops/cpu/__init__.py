"""CPU kernels, written in Numba. Each launcher fills the outputs of the op of the same name in `sparsefuse.ops`.

No result depends on the number of threads: a sum is split by its size alone, and the partial sums are added in order.
"""
