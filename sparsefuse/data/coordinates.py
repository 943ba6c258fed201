"""From a file's coordinates, in any unit and reference system, to level metres."""

from functools import lru_cache
from math import isnan, nan
from typing import Any, NamedTuple

import numpy as np

from sparsefuse.errors import InputError, unknown
from sparsefuse.io.scan import UNITS, Scan

_MAX_DISTORTION = 0.01  # of a projection's lengths, past which they are not taken for those on the ground
_FIRST_POINTS = 1000  # that say where on the Earth a scan lies
_EARTH_RADII = 6.3e6, 6.45e6
_MAX_HEIGHT = 2e4  # metres. A larger z on the Earth's surface is a geocentric coordinate.
_MAX_DEGREES = 400, 100  # of longitude and latitude, which some systems count in grads
_WGS_84, _WGS_84_GEOCENTRIC = "EPSG:4326", "EPSG:4978"


class Frame(NamedTuple):
    """How a scan's coordinates become metres, with z up. Scans with equal frames can be joined."""

    horizontal: float  # metres in a unit, or NaN for degrees
    height: float
    crs: str | None = None  # as text that PROJ reads
    origin: tuple[int, int] | None = None  # the longitude and latitude of a local projection, where one is needed
    is_assumed: bool = False  # whether neither the file nor the user has given the horizontal unit

    def to_metres(self, xyz: np.ndarray) -> np.ndarray:
        """[N, 3] -> [N, 3]. A point that lies nowhere on the Earth is not finite."""
        if self.origin is None:
            return xyz * [self.horizontal, self.horizontal, self.height]
        longitude, latitude, height = self._geodetic(xyz)
        return np.column_stack([*_local_projection(self.crs, self.origin)(longitude, latitude), height])

    def level(self, normals: np.ndarray) -> np.ndarray:
        """Geocentric normals [N, 3] as east, north and up. Any others are that already."""
        if self.origin is None or not _horizontal_crs(self.crs).is_geocentric:
            return normals
        (cos_lon, cos_lat), (sin_lon, sin_lat) = np.cos(np.radians(self.origin)), np.sin(np.radians(self.origin))
        east, up = [-sin_lon, cos_lon, 0], [cos_lat * cos_lon, cos_lat * sin_lon, sin_lat]
        return normals @ np.column_stack([east, np.cross(up, east), up])

    def _geodetic(self, xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Longitudes, latitudes and heights in metres, [N] each."""
        crs, transformer = _horizontal_crs(self.crs), _to_geodetic(self.crs)
        to_own_unit = 1.0 if crs.is_geographic else self.horizontal / crs.axis_info[0].unit_conversion_factor
        if crs.is_geocentric:
            return transformer.transform(*(xyz * to_own_unit).T)
        return *transformer.transform(*(xyz[:, :2] * to_own_unit).T), xyz[:, 2] * self.height


def parse_unit(text: str | None) -> tuple[float | None, float | None]:
    """`ft`, or `m,ft` with the height's apart, as metres in each. Degrees are NaN."""
    if text is None:
        return None, None
    horizontal, _, height = (part.strip().lower() for part in text.partition(","))
    for name, known in ((horizontal, [*UNITS, "deg"]), (height or "m", [*UNITS])):
        if name not in known:
            raise unknown("unit", name, known)
    return UNITS.get(horizontal, nan), UNITS.get(height)


def frame_of(scan: Scan, source: str, unit: str | None) -> Frame:
    """From a scan's first chunk. What the file states goes before `unit`."""
    (given, given_height), spot = parse_unit(unit), _spot(scan.xyz)
    stated, stated_height, crs = _stated_reference(scan)
    horizontal = stated or given or 1.0
    if isnan(horizontal) and (abs(spot[0, :2]) > _MAX_DEGREES).any():
        if given is None or isnan(given):
            x, y, _ = spot[0]
            raise InputError(f"{source} should be in degrees, but lies at {x:.6g}, {y:.6g}: give its unit with --unit")
        return Frame(given, stated_height or given_height or given)
    implied_height = scan.unit[1] if scan.unit else 1.0 if isnan(horizontal) else horizontal
    frame = Frame(horizontal, stated_height or given_height or implied_height, crs, is_assumed=not (stated or given))
    if isnan(horizontal) and not (crs and _horizontal_crs(crs).is_geographic):
        frame = frame._replace(crs=_WGS_84)
    elif not crs and _is_on_earth(spot * horizontal) and abs(spot[0, 2]) * horizontal > _MAX_HEIGHT:
        frame = frame._replace(crs=_WGS_84_GEOCENTRIC)
    return frame._replace(origin=_local_origin(frame, spot)) if frame.crs else frame


def _stated_reference(scan: Scan) -> tuple[float | None, float | None, str | None]:
    """The horizontal unit, the unit of heights, and the CRS if it is one that PROJ knows."""
    horizontal = scan.unit[0] if scan.unit else None
    if not scan.crs:
        return horizontal, scan.height_unit, None
    from sparsefuse.io.crs import axis_units, parse_crs  # a scan without a CRS need not wait for pyproj to load

    crs = parse_crs(scan.crs)
    implied, implied_height = (None, None) if scan.unit else axis_units(crs)
    return horizontal or implied, scan.height_unit or implied_height, scan.crs if crs else None


def _spot(xyz: np.ndarray) -> np.ndarray:
    """The median of the first points that have coordinates, [1, 3]."""
    if not np.isfinite(first := xyz[:_FIRST_POINTS]).all():
        first = xyz[np.isfinite(xyz).all(1)][:_FIRST_POINTS]
    return np.median(first, axis=0, keepdims=True) if len(first) else np.zeros((1, 3))


def _is_on_earth(geocentric: np.ndarray) -> bool:
    return bool(_EARTH_RADII[0] < np.linalg.norm(geocentric) < _EARTH_RADII[1])


def _local_origin(frame: Frame, spot: np.ndarray) -> tuple[int, int] | None:
    """The whole degrees nearest to `spot` [1, 3], unless the coordinates are level lengths there as they are.

    So are those that lie where their system cannot reach, since the file has then only been tagged with it.
    """
    import pyproj

    crs = _horizontal_crs(frame.crs)
    is_geocentric = crs.is_geocentric and _is_on_earth(spot * frame.horizontal)
    if not (isnan(frame.horizontal) or crs.is_projected or is_geocentric):
        return None
    try:
        longitude, latitude = (float(values[0]) for values in frame._geodetic(spot)[:2])
        if not np.isfinite([longitude, latitude]).all():
            return None
        origin = round(longitude), round(latitude)
        if not crs.is_projected:
            return origin
        steps = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0]]) / frame.horizontal
        start, *ends = frame._replace(origin=origin).to_metres(spot + steps)[:, :2]
    except pyproj.exceptions.ProjError:
        return None
    if not np.isfinite(ends).all() or abs(np.linalg.svd(ends - start)[1] - 1).max() <= _MAX_DISTORTION:
        return None
    area = pyproj.CRS(code).area_of_use if (code := crs.to_epsg()) else None
    is_outside = area and not (
        area.south <= latitude <= area.north and (longitude - area.west) % 360 <= ((area.east - area.west) % 360 or 360)
    )
    return None if is_outside else origin


def _horizontal_crs(text: str | None) -> Any:
    from sparsefuse.io.crs import horizontal_part, parse_crs

    crs = parse_crs(text)
    assert crs is not None
    return horizontal_part(crs)


def _ellipsoid(text: str | None) -> dict[str, Any]:
    ellipsoid = _horizontal_crs(text).ellipsoid
    return {"a": ellipsoid.semi_major_metre, "b": ellipsoid.semi_minor_metre}


@lru_cache(16)
def _to_geodetic(text: str | None) -> Any:
    """On the system's own ellipsoid, so that no datum is shifted."""
    import pyproj

    crs, geodetic = _horizontal_crs(text), pyproj.CRS(proj="longlat", **_ellipsoid(text))
    return pyproj.Transformer.from_crs(crs, geodetic.to_3d() if crs.is_geocentric else geodetic, always_xy=True)


@lru_cache(16)
def _local_projection(text: str | None, origin: tuple[int, int]) -> Any:
    """Lambert's azimuthal one, which also gives a stray point on the far side of the Earth a finite place."""
    import pyproj

    return pyproj.Proj(proj="laea", lon_0=origin[0], lat_0=origin[1], **_ellipsoid(text))
