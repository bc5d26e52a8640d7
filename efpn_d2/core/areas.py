"""Parts of a scene: the ground that was labelled, that is held out, or that is to be searched.

An area is a shapely polygon, or several, in the scene's pixels. None is the whole scene.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import shapely

from efpn_d2.core.affine import Affine, Size, Window
from efpn_d2.core.geometry import bounds, corners
from efpn_d2.core.scene import CUT, Labels, Scene

Area = Any
ENOUGH_INSIDE = 0.7  # of an object, for it to count as one of the area's


def only_polygons(geometry: Any) -> Area:
    """Without the lines and points that an intersection may leave."""
    parts = shapely.get_parts(shapely.get_parts(geometry))
    return shapely.multipolygons(parts[shapely.area(parts) > 0]) or shapely.MultiPolygon()


def area_of(scene: Scene) -> Area:
    return shapely.box(0, 0, scene.width, scene.height) if scene.area is None else scene.area


def within(scene: Scene, area: Area) -> Scene:
    """The part of `scene` in `area`. Objects outside it go, and those that its edge cuts are marked CUT."""
    before = area_of(scene)
    area = only_polygons(shapely.intersection(before, area))
    if area.area >= before.area * (1 - 1e-9):
        return scene
    return replace(
        scene, area=area, labels=_inside(scene.labels, area, before), published=_inside(scene.published, area, before)
    )


def holds_centres(area: Area, polygons: np.ndarray) -> np.ndarray:
    shapely.prepare(area)
    return shapely.intersects_xy(area, *polygons.mean(axis=1).T)


def window_around(area: Area, size: Size) -> Window:
    """Inside an image of `size`."""
    if area is None:
        return 0, 0, *size
    x0, y0, x1, y1 = np.clip(area.bounds, 0, size * 2)
    return math.floor(x0), math.floor(y0), math.ceil(x1), math.ceil(y1)


def touches(area: Area, windows: np.ndarray) -> np.ndarray:
    """Whether each of the (N, 4) windows has ground in the area."""
    shapely.prepare(area)
    return shapely.intersects(area, shapely.box(*(windows + np.array([0.5, 0.5, -0.5, -0.5])).T))


def pixels_outside(area: Area, window: Window, size: Size) -> np.ndarray | None:
    """A (height, width) mask over a picture of `window` at `size`; None if all of it lies in the area."""
    shapely.prepare(area)
    if area.covers(shapely.box(*window)):
        return None
    centres = np.stack(np.meshgrid(np.arange(size[0]), np.arange(size[1])), axis=-1) + 0.5
    x, y = np.moveaxis(Affine.to_window(size, window)(centres), -1, 0)
    return ~shapely.intersects_xy(area, x, y)


def random_point(area: Area, random: np.random.Generator) -> np.ndarray:
    parts = shapely.get_parts(area)
    part = parts[random.choice(len(parts), p=shapely.area(parts) / shapely.area(parts).sum())]
    tried = random.uniform(part.bounds[:2], part.bounds[2:], (64, 2))
    inside = tried[shapely.intersects_xy(part, *tried.T)]
    return inside[0] if len(inside) else shapely.get_coordinates(part.point_on_surface())[0]


def _inside(labels: Labels, area: Area, before: Area) -> Labels:
    """A share is of what the object had in the area `before`, so the image's own edge cuts none."""
    shapes = shapely.convex_hull(shapely.polygons(labels.polygons))
    shapely.prepare(area)
    share = shapely.covers(area, shapes).astype(float)
    on_edge = (share == 0) & shapely.intersects(area, shapes)
    inside, had = (shapely.area(shapely.intersection(shapes[on_edge], own)) for own in (area, before))
    share[on_edge] = inside / np.maximum(had, 1e-12)
    difficulty = np.where(share >= ENOUGH_INSIDE, labels.difficulty, np.maximum(labels.difficulty, CUT))
    return replace(labels, difficulty=difficulty)[share > 0]


def resized(scene: Scene, zoom: tuple[float, float]) -> Scene:
    """The scene as if its image were larger by `zoom`, across and down."""
    width, height = (max(1, round(side * factor)) for side, factor in zip((scene.width, scene.height), zoom))
    to_new = Affine.to_window((scene.width, scene.height), (0, 0, width, height))

    def moved(labels: Labels) -> Labels:
        return replace(labels, polygons=to_new(labels.polygons), limits=bounds(to_new(corners(labels.boxes))))

    area = None if scene.area is None else shapely.transform(scene.area, to_new)
    return replace(
        scene, width=width, height=height, area=area, labels=moved(scene.labels), published=moved(scene.published)
    )
