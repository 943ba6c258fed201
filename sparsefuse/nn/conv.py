"""Sparse convolution layers. Each equals the torch layer of that name on the dense input, read at the output sites."""

from typing import get_args

from torch import Tensor, nn

from sparsefuse import ops
from sparsefuse.engines import get_engine
from sparsefuse.engines.base import Engine, Operator
from sparsefuse.errors import InputError, unknown
from sparsefuse.nn.checks import check_features
from sparsefuse.ops.window import Size, Window
from sparsefuse.structures import Grid, SparseTensor
from sparsefuse.structures.grid import SiteRule
from sparsefuse.validation import PositiveInt, validated


def convolve(
    engine: Engine,
    x: SparseTensor,
    grid: Grid,
    kernel: Tensor,
    window: Window,
    transposed: bool,
    epilogue: ops.Epilogue,
) -> Tensor:
    """Convolves `x` [V, C] with `kernel` [D, C, kx, ky, kz], and returns a row [D] for each row of `grid`.

    Both may hold duplicate coordinates. Duplicate inputs are averaged, and duplicate outputs get the same result.
    """
    x = x.merged()
    target, inverse = grid.unique() if grid.has_repeats else (grid, None)
    link = target.link(x.grid, window) if transposed else x.grid.link(target, window)
    if inverse is None:
        return engine.convolve(x.feat, kernel, link, transposed, epilogue)
    return epilogue.apply(ops.gather(engine.convolve(x.feat, kernel, link, transposed, ops.Epilogue()), inverse))


class SparseConv(nn.Module):
    """The base class of the sparse convolutions. `weight` is contiguous, and has the same shape on every engine."""

    @validated
    def __init__(
        self,
        operator: Operator,
        in_channels: PositiveInt,
        out_channels: PositiveInt,
        window: Window,
        bias: bool,
        engine: str,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.window = in_channels, out_channels, window
        self.transposed = operator == "transposed"
        self.engine = get_engine(engine, operator)
        dense_class = nn.ConvTranspose3d if self.transposed else nn.Conv3d
        dense = dense_class(in_channels, out_channels, window.kernel, bias=bias)  # for torch's initialisation
        self.weight, self.bias = dense.weight, dense.bias

    @property
    def kernel(self) -> Tensor:
        """A view of `weight` as [out, in, kx, ky, kz], whether or not the layer is transposed."""
        return self.weight.transpose(0, 1) if self.transposed else self.weight

    def _convolve_onto(self, x: SparseTensor, grid: Grid, residual: Tensor | None, relu: bool) -> SparseTensor:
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
    """A submanifold sparse convolution, like spconv's `SubMConv3d`: the output has the input's coordinates and order.

    The kernel is centred, so `kernel_size` must be odd. `weight` is [out, in, kx, ky, kz].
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
        """Convolves `x`, adds `residual` [V, out] if there is one, and then applies a ReLU if `relu` is true."""
        return self._convolve_onto(x, x.grid, residual, relu)


class SparseConv3d(SparseConv):
    """A strided sparse convolution. Its output has new coordinates, sorted by (batch, x, y, z).

    `sites` chooses them: "floor" gives `floor(c / stride)`, as in MinkowskiEngine, and "touched" gives every output
    whose window holds a voxel, as in spconv. Without `padding`, an odd kernel is centred and an even one is not padded.
    `weight` is [out, in, kx, ky, kz].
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
        self.sites = checked_site_rule(sites)

    def forward(
        self, x: SparseTensor, target: SparseTensor | None = None, *, residual: Tensor | None = None, relu: bool = False
    ) -> SparseTensor:
        """Convolves `x`. With a `target`, the result has its coordinates and row order, and `sites` is ignored."""
        grid = x.grid.coarser(self.window, self.sites) if target is None else target.grid
        return self._convolve_onto(x, grid, residual, relu)


class SparseConvTranspose3d(SparseConv):
    """A transposed sparse convolution, which upsamples onto the coordinates of any given tensor.

    Give it the kernel size, stride and padding of the `SparseConv3d` that it mirrors. `weight` is
    [in, out, kx, ky, kz], as in torch.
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
    ) -> None:
        window = Window.of(kernel_size, stride, padding, dilation)
        super().__init__("transposed", in_channels, out_channels, window, bias, engine)

    def forward(
        self, x: SparseTensor, target: SparseTensor, *, residual: Tensor | None = None, relu: bool = False
    ) -> SparseTensor:
        """Upsamples `x` onto the coordinates of `target`, in its row order. The features of `target` are not read."""
        return self._convolve_onto(x, target.grid, residual, relu)


def checked_site_rule(sites: SiteRule) -> SiteRule:
    if sites not in get_args(SiteRule):
        raise unknown("site rule", sites, get_args(SiteRule))
    return sites
