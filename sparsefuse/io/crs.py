"""The units of a coordinate reference system."""

from functools import lru_cache
from math import nan

import pyproj


@lru_cache(64)
def parse_crs(text: str | None) -> pyproj.CRS | None:
    """None for text that names no system, as E57's free text may."""
    try:
        return pyproj.CRS(text) if text else None
    except pyproj.exceptions.CRSError:
        return None


def horizontal_part(crs: pyproj.CRS) -> pyproj.CRS:
    """Without a vertical system or a datum shift that is attached to it."""
    inner = crs.sub_crs_list[0] if crs.is_compound else crs.source_crs if crs.is_bound else None
    return crs if inner is None else horizontal_part(inner)


def axis_units(crs: pyproj.CRS | None) -> tuple[float | None, float | None]:
    """The metres in a horizontal unit, NaN for an angle, and in a unit of height, negative for a depth."""
    horizontal = height = None
    for axis in crs.axis_info if crs else ():
        if axis.direction in ("up", "down"):
            height = axis.unit_conversion_factor * (1 if axis.direction == "up" else -1)
        elif crs is not None:
            horizontal = nan if horizontal_part(crs).is_geographic else axis.unit_conversion_factor
    return horizontal, height


@lru_cache(256)
def is_same_crs(first: str, second: str) -> bool:
    """Whether two texts name one system, as WKT and GeoTIFF keys from different programs may."""
    a, b = pyproj.CRS(first), pyproj.CRS(second)
    return a.equals(b, ignore_axis_order=True) or (a.to_epsg() or -1) == b.to_epsg()
