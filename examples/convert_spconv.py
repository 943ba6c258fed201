"""Moves a spconv network onto the native engine, and trains it where spconv cannot: on a CPU, in bfloat16."""

import spconv.pytorch as spconv
import torch

import sparsefuse as sf

network = spconv.SparseSequential(
    spconv.SubMConv3d(4, 16, 3, indice_key="fine"),
    torch.nn.ReLU(),
    spconv.SparseConv3d(16, 32, 3, stride=2, padding=1, indice_key="down"),
    torch.nn.ReLU(),
    spconv.SparseInverseConv3d(32, 2, 3, indice_key="down"),
)
network = sf.convert(network)

cells = (torch.rand(2, 16, 16, 16) < 0.2).nonzero().int()
x = spconv.SparseConvTensor(torch.randn(len(cells), 4), cells, [16, 16, 16], batch_size=2)
optimizer, losses = torch.optim.Adam(network.parameters(), 0.01), []
for _ in range(20):
    with torch.autocast("cpu", torch.bfloat16):
        loss = torch.nn.functional.cross_entropy(network(x).features, (x.features[:, 0] > 0).long())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}")
