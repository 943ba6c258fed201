"""The coordinate reference system and the units of a LAS file, from its WKT or its GeoTIFF keys."""

from collections.abc import Mapping
from math import isclose, nan
from typing import Any

import numpy as np
import pyproj
from pyproj.database import get_units_map

from sparsefuse.io.crs import axis_units, parse_crs
from sparsefuse.io.las_container import Container, Record

_WKT, _KEYS, _DOUBLES = ((b"LASF_Projection", number) for number in (2112, 34735, 34736))
_SECOND_WKT = b"liblas", 2112
_USES_WKT_BIT = 16  # of the header's encoding

# GeoTIFF's keys and values.
_MODEL_TYPE, _GEODETIC_CRS, _PROJECTED_CRS, _VERTICAL_CRS = 1024, 2048, 3072, 4096
_PROJECTED_UNIT, _PROJECTED_UNIT_SIZE, _VERTICAL_UNIT = 3076, 3077, 4099
_PROJECTED, _GEOGRAPHIC, _GEOCENTRIC = 1, 2, 3
_USER_DEFINED = 32767


def read_reference(container: Container) -> dict[str, Any]:
    """A scan's `crs`, `unit` and `height_unit`. Of the keys and the WKT, the one that the header names goes first."""
    texts = (data.partition(b"\0")[0] for data in container.data_of(_WKT) + container.data_of(_SECOND_WKT))
    from_wkt = next(filter(None, (parse_crs(text.decode("utf-8", "replace")) for text in texts)), None)
    keys = _geo_keys(container)
    from_keys = _crs_of_keys(keys)
    sources = [(from_keys, _units_of_keys(keys)), (from_keys, axis_units(from_keys)), (from_wkt, axis_units(from_wkt))]
    if container.header["encoding"] & _USES_WKT_BIT:
        sources.insert(0, sources.pop())
    crs = next((crs for crs, _ in sources if crs is not None), None)
    horizontal, height = (next((units[axis] for _, units in sources if units[axis]), None) for axis in range(2))
    unit = (horizontal, height or (1.0 if np.isnan(horizontal) else horizontal)) if horizontal else None
    return {"crs": None if crs is None else crs.to_wkt(), "unit": unit, "height_unit": height}


def crs_records(text: str | None) -> list[Record]:
    """For a new LAS 1.4. Its specification asks for the first version of WKT, which has no ellipsoidal heights."""
    if (crs := parse_crs(text)) is None:
        return []
    for form, version in ((crs, "WKT1_GDAL"), (crs.to_2d(), "WKT1_GDAL"), (crs, "WKT2_2019")):
        try:
            return [Record(*_WKT, form.to_wkt(version).encode() + b"\0")]
        except pyproj.exceptions.CRSError:
            continue
    return []


def _geo_keys(container: Container) -> dict[int, float]:
    """Those whose value is a number."""
    directory, doubles = (b"".join(container.data_of(kind)[:1]) for kind in (_KEYS, _DOUBLES))
    entries = np.frombuffer(directory, "<u2", len(directory) // 8 * 4).reshape(-1, 4)[1:].tolist()
    numbers = np.frombuffer(doubles, "<f8", len(doubles) // 8).tolist()
    keys = {key: value for key, location, _, value in entries if location == 0}
    return keys | {
        key: numbers[at] for key, location, _, at in entries if location == _DOUBLES[1] and at < len(numbers)
    }


def _epsg(code: float | None) -> pyproj.CRS | None:
    return parse_crs(f"EPSG:{int(code)}") if code and code < _USER_DEFINED else None


def _crs_of_keys(keys: Mapping[int, float]) -> pyproj.CRS | None:
    """None for a projection that is user-defined: the geodetic system beside it is only what it is based on."""
    is_projected = keys.get(_MODEL_TYPE) == _PROJECTED or keys.get(_PROJECTED_CRS)
    horizontal = _epsg(keys.get(_PROJECTED_CRS if is_projected else _GEODETIC_CRS))
    if horizontal is None or (horizontal.is_vertical and not horizontal.is_compound):
        return None
    if keys.get(_MODEL_TYPE) == _GEOCENTRIC and horizontal.is_geographic and (ellipsoid := horizontal.ellipsoid):
        return pyproj.CRS(proj="geocent", a=ellipsoid.semi_major_metre, b=ellipsoid.semi_minor_metre)
    vertical = _vertical_crs(keys)
    if (
        vertical is None
        or len(horizontal.axis_info) != 2
        or not isclose(axis_units(vertical)[1] or 0, _height_unit(keys) or 0)
    ):
        return horizontal
    return pyproj.crs.CompoundCRS(f"{horizontal.name} + {vertical.name}", [horizontal, vertical])


def _vertical_crs(keys: Mapping[int, float]) -> pyproj.CRS | None:
    crs = _epsg(keys.get(_VERTICAL_CRS))
    return crs if crs is not None and crs.is_vertical and not crs.is_compound else None


def _height_unit(keys: Mapping[int, float]) -> float | None:
    return _linear_unit(keys.get(_VERTICAL_UNIT)) or axis_units(_vertical_crs(keys))[1]


def _units_of_keys(keys: Mapping[int, float]) -> tuple[float | None, float | None]:
    """A unit's own key goes before the one that a system's code implies."""
    if keys.get(_MODEL_TYPE) == _GEOGRAPHIC and not keys.get(_PROJECTED_CRS):
        return nan, _height_unit(keys)
    code = keys.get(_PROJECTED_UNIT)
    return keys.get(_PROJECTED_UNIT_SIZE) if code == _USER_DEFINED else _linear_unit(code), _height_unit(keys)


def _linear_unit(code: float | None) -> float | None:
    units = get_units_map("EPSG", "linear").values() if code else ()
    return next((unit.conv_factor for unit in units if int(unit.code) == code), None)
