"""Triton kernels. Each launcher fills the outputs of the op of the same name one folder up.

Tensors arrive contiguous, except those that the op names as `strided`. No kernel is specialised on a row count, which
only chooses among a convolution's few variants.

In a matrix product, BLOCK_M × BLOCK_N is the output tile and BLOCK_K is the step of the reduction. Elsewhere BLOCK_M
counts rows, BLOCK_C channels and BLOCK_K neighbours.
"""
