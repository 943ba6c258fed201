"""Puts PVCLayer, APCF and FSM between MinkowskiEngine's own layers. spconv's tensors work the same way."""

import MinkowskiEngine as ME
import torch

import sparsefuse as sf

cells = (torch.rand(2, 16, 16, 16) < 0.2).nonzero().int().contiguous()
x = ME.SparseTensor(torch.randn(len(cells), 4), cells)

fine = sf.nn.PVCLayer(4, 16, grid=8)(x)
coarse = ME.MinkowskiConvolution(16, 32, kernel_size=2, stride=2, dimension=3)(fine)
mixed, coarse = sf.nn.APCF([16, 32])([fine, coarse])
up = ME.MinkowskiConvolutionTranspose(32, 16, kernel_size=2, stride=2, dimension=3)(coarse)
out = ME.cat(sf.nn.FSM(16)(mixed.F, up), x)

out.F.square().mean().backward()
print(f"{type(out).__name__} with {out.F.shape[1]} channels")
