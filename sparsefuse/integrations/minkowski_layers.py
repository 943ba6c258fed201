"""MinkowskiEngine's layers on the native engine. Its coordinate manager still makes and owns the sites.

Its kernels count offsets with x fastest and ours with z fastest, so grids are taken with their axes mirrored.
"""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from sparsefuse import ops
from sparsefuse.engines.native import NativeEngine
from sparsefuse.errors import InputError
from sparsefuse.integrations.recipes import Recipe, Unsupported, three
from sparsefuse.nn.checks import check_features
from sparsefuse.nn.conv import convolve
from sparsefuse.ops.dispatch import acc_dtype
from sparsefuse.ops.keys import constant
from sparsefuse.structures import Grid, SparseTensor, foreign

_ENGINE = NativeEngine()
_INSTANCE_EPS = 1e-8


def _window(layer: Any) -> ops.Window:
    shape = layer.kernel_generator
    if shape.region_type.name != "HYPER_CUBE" or shape.axis_types is not None:
        raise Unsupported("has a kernel that is not a cube")
    kernel, stride, dilation = (
        three(v[::-1], 1) for v in (shape.kernel_size, shape.kernel_stride, shape.kernel_dilation)
    )
    return ops.Window.of(kernel, stride, None, dilation)


def _check(layer: Any) -> None:
    _window(layer)
    if layer.kernel_generator.expand_coordinates and not layer.is_transpose:
        raise Unsupported("expands its coordinates")


def _prepare(layer: Any) -> None:
    layer.window = _window(layer)


def _grid(x: Any, key: Any = None) -> Grid:
    return foreign.minkowski_grid(x.coordinate_manager, key or x.coordinate_map_key, mirrored=True)


def _on(x: Any, key: Any, feat: Tensor) -> Any:
    return type(x)(feat, coordinate_map_key=key, coordinate_manager=x.coordinate_manager)


def _convolution(layer: Any, input: Any, coordinates: Any = None) -> Any:
    check_features(layer, input.F, layer.in_channels)
    bias = None if layer.bias is None else layer.bias[0]
    if layer.use_mm:
        return foreign.with_feat(input, ops.linear(input.F, layer.kernel.T, bias))
    key, x = _output_key(layer, input, coordinates), SparseTensor(input.F, _grid(input))
    kernel = layer.kernel.unflatten(0, layer.window.kernel).permute(4, 3, 0, 1, 2)
    out = convolve(_ENGINE, x, _grid(input, key), kernel, layer.window, layer.is_transpose, ops.Epilogue(bias))
    return _on(input, key, out)


def _pooling(layer: Any, input: Any, coordinates: Any = None) -> Any:
    key = _output_key(layer, input, coordinates)
    table = _grid(input).link(_grid(input, key), layer.window).down()
    return _on(input, key, ops.gather_pool(input.F, table, _reduction(layer)))


def _reduction(layer: Any) -> str:
    return {"AVG": "mean", "MAX": "max", "SUM": "sum"}[layer.pooling_mode.name.split("_")[1]]


def _output_key(layer: Any, input: Any, given: Any) -> Any:
    manager, own, shape = input.coordinate_manager, input.coordinate_map_key, layer.kernel_generator
    steps = zip(input.tensor_stride, shape.kernel_stride, strict=True)
    stride = [cell // step if layer.is_transpose else cell * step for cell, step in steps]
    if given is not None and not shape.expand_coordinates:
        key = (
            manager.insert_and_map(given)[0]
            if isinstance(given, Tensor)
            else getattr(given, "coordinate_map_key", given)
        )
        if key.get_tensor_stride() != stride:
            raise InputError(
                f"the layer leads to a tensor stride of {stride}, but `coordinates` have {key.get_tensor_stride()}"
            )
        return key
    if not layer.is_transpose:
        return own if stride == input.tensor_stride else manager.stride(own, shape.kernel_stride)
    if min(stride) < 1:
        raise InputError(f"a tensor stride of {input.tensor_stride} cannot be divided by {shape.kernel_stride}")
    known = [key for key in manager._manager.get_coordinate_map_keys(stride) if key.get_key()[1] == ""]
    if known and not shape.expand_coordinates:
        return known[0]
    cells = _grid(input).sites.reached(layer.window).coords[:, : len(stride) + 1]
    coords = torch.cat([cells[:, :1], cells[:, 1:].flip(1) * constant(stride, cells)], 1)
    return manager.insert_and_map(coords.int(), stride)[0]


def _batch(x: Any) -> Tensor:
    return x.C[:, 0].long()


def _global_pooling(layer: Any, input: Any, coordinates: Any = None) -> Any:
    manager = input.coordinate_manager
    is_field = hasattr(input, "coordinate_field_map_key")
    key = manager.origin_field() if is_field else manager.origin()
    clouds = manager.get_coordinates(key)[:, 0].long()
    pooled = ops.scatter(input.F, _batch(input), int(clouds.max()) + 1, _reduction(layer))
    return import_module("MinkowskiEngine").SparseTensor(
        pooled[clouds], coordinate_map_key=key, coordinate_manager=manager
    )


def _broadcast(layer: Any, input: Any, input_glob: Any) -> Any:
    clouds = _batch(input_glob)
    by_cloud = ops.gather(ops.scatter(input_glob.F, clouds, int(clouds.max()) + 1, "sum"), _batch(input))
    is_sum = "ADDIT" in layer.operation_type.name
    return foreign.with_feat(input, input.F + by_cloud if is_sum else input.F * by_cloud)


def _instance_norm(layer: Any, input: Any) -> Any:
    batch = _batch(input)
    mean = partial(ops.scatter, rows=batch, size=int(batch.max()) + 1)
    x = input.F.to(acc_dtype(input.F))
    centred = x - ops.gather(mean(x), batch)
    out = centred * ops.gather((mean(centred.square()) + _INSTANCE_EPS).rsqrt(), batch) * layer.weight + layer.bias
    return foreign.with_feat(input, out.to(input.F.dtype))


_LACKING = (
    "MinkowskiChannelwiseConvolution", "MinkowskiInterpolation", "MinkowskiPoolingTranspose", "MinkowskiPruning",
    "MinkowskiUnion",
)  # fmt: skip
RECIPES: dict[str, Recipe | None] = {
    "MinkowskiConvolutionBase": Recipe(_convolution, _check, _prepare),
    "MinkowskiPoolingBase": Recipe(_pooling, _check, _prepare),
    "MinkowskiGlobalPooling": Recipe(_global_pooling),
    "MinkowskiGlobalMaxPooling": Recipe(_global_pooling),
    "MinkowskiBroadcastBase": Recipe(_broadcast),
    "MinkowskiInstanceNorm": Recipe(_instance_norm),
    **dict.fromkeys(_LACKING),
}
