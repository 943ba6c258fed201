"""Sparse convolution layers. Each equals its torch namesake on the densified input, read at the output sites."""

from typing import get_args

from torch import Tensor, nn

from sparsefuse import ops
from sparsefuse.engines import get_engine
from sparsefuse.engines.base import Engine, Operator
from sparsefuse.errors import InputError, require_positive, unknown
from sparsefuse.nn.checks import check_features
from sparsefuse.ops.window import Size, Window
from sparsefuse.structures import Grid, SparseTensor
from sparsefuse.structures.grid import SiteRule


def convolve(
    engine: Engine,
    x: SparseTensor,
    grid: Grid,
    kernel: Tensor,
    window: Window,
    transposed: bool,
    epilogue: ops.Epilogue,
) -> Tensor:
    """[V, C], [D, C, kx, ky, kz] -> a row [D] for each row of `grid`. Sites may repeat on either side."""
    x = x.merged()
    target, rows = grid.unique() if grid.has_repeats else (grid, None)
    link = target.link(x.grid, window) if transposed else x.grid.link(target, window)
    if rows is None:
        return engine.convolve(x.feat, kernel, link, transposed, epilogue)
    return epilogue.apply(ops.gather(engine.convolve(x.feat, kernel, link, transposed, ops.Epilogue()), rows))


class SparseConv(nn.Module):
    """The common part. `weight` has the same shape on every engine, and is contiguous."""

    def __init__(
        self, operator: Operator, in_channels: int, out_channels: int, window: Window, bias: bool, engine: str
    ) -> None:
        super().__init__()
        require_positive(in_channels=in_channels, out_channels=out_channels)
        self.in_channels, self.out_channels, self.window = in_channels, out_channels, window
        self.transposed = operator == "transposed"
        self.engine = get_engine(engine, operator)
        dense = (nn.ConvTranspose3d if self.transposed else nn.Conv3d)(
            in_channels, out_channels, window.kernel, bias=bias
        )
        self.weight, self.bias = dense.weight, dense.bias

    @property
    def kernel(self) -> Tensor:
        """`weight` as [out, in, kx, ky, kz]."""
        return self.weight.transpose(0, 1) if self.transposed else self.weight

    def _onto(self, x: SparseTensor, grid: Grid, residual: Tensor | None, relu: bool) -> SparseTensor:
        check_features(self, x.feat, self.in_channels)
        if x.feat.device != self.weight.device:
            raise InputError(f"the features are on {x.feat.device} but the layer is on {self.weight.device}")
        if residual is not None and residual.shape != (len(grid.coords), self.out_channels):
            raise InputError(
                f"the residual must be [{len(grid.coords)}, {self.out_channels}], not {list(residual.shape)}"
            )
        epilogue = ops.Epilogue(self.bias, residual, relu)
        return SparseTensor(convolve(self.engine, x, grid, self.kernel, self.window, self.transposed, epilogue), grid)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, {self.window}, engine={self.engine.name}"


class SubmanifoldConv3d(SparseConv):
    """A centred kernel of odd size, whose output has the input's sites in the input's order.

    `weight` is [out, in, kx, ky, kz].
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        dilation: Size = 1,
        bias: bool = False,
        engine: str = "auto",
    ) -> None:
        window = Window.of(kernel_size, dilation=dilation)
        if not window.is_centred:
            raise InputError(f"a submanifold kernel needs a centre, so kernel_size must be odd, not {kernel_size}")
        super().__init__("submanifold", in_channels, out_channels, window, bias, engine)

    def forward(self, x: SparseTensor, *, residual: Tensor | None = None, relu: bool = False) -> SparseTensor:
        """`residual` [V, out] is added to the result, before the `relu`."""
        return self._onto(x, x.grid, residual, relu)


class SparseConv3d(SparseConv):
    """A strided convolution onto new sites, in (batch, x, y, z) order. `weight` is [out, in, kx, ky, kz].

    `sites` is "floor" for `floor(c / stride)`, as in MinkowskiEngine, or "touched" for every output whose window holds
    a voxel, as in spconv. Without `padding`, an odd kernel is centred and an even one is not padded.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 2,
        stride: Size = 2,
        padding: Size | None = None,
        dilation: Size = 1,
        bias: bool = False,
        engine: str = "auto",
        sites: SiteRule = "floor",
    ) -> None:
        window = Window.of(kernel_size, stride, padding, dilation)
        super().__init__("strided", in_channels, out_channels, window, bias, engine)
        self.sites = checked_rule(sites)

    def forward(
        self, x: SparseTensor, target: SparseTensor | None = None, *, residual: Tensor | None = None, relu: bool = False
    ) -> SparseTensor:
        """With a `target`, the result has its sites, in its order, and not those of the rule."""
        grid = x.grid.coarser(self.window, self.sites) if target is None else target.grid
        return self._onto(x, grid, residual, relu)


class SparseConvTranspose3d(SparseConv):
    """The way back from `SparseConv3d`, onto any tensor's sites. `weight` is [in, out, kx, ky, kz], as in torch."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 2,
        stride: Size = 2,
        padding: Size | None = None,
        dilation: Size = 1,
        bias: bool = False,
        engine: str = "auto",
    ) -> None:
        window = Window.of(kernel_size, stride, padding, dilation)
        super().__init__("transposed", in_channels, out_channels, window, bias, engine)

    def forward(
        self, x: SparseTensor, target: SparseTensor, *, residual: Tensor | None = None, relu: bool = False
    ) -> SparseTensor:
        """The result has `target`'s sites, in its order; `target`'s features are not read."""
        return self._onto(x, target.grid, residual, relu)


def checked_rule(sites: SiteRule) -> SiteRule:
    if sites not in get_args(SiteRule):
        raise unknown("site rule", sites, get_args(SiteRule))
    return sites
