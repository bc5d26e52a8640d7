"""Telling whether two datasets hold the same scenes, wherever their files lie."""

import hashlib
from collections import Counter, defaultdict
from pathlib import Path

from efpn_d2.core.dataset import Dataset
from efpn_d2.core.files import fingerprint
from efpn_d2.core.scene import Scene

DIGEST_VERSION = 2
_SHARE_THAT_MAY_GO = 0.01


def scene_digests(dataset: Dataset) -> list[str]:
    """A short hash of each scene's name, size and labels."""
    return [_digest(scene) for scene in dataset.scenes]


def _digest(scene: Scene) -> str:
    digest = hashlib.blake2b(repr((Path(scene.name).name, scene.width, scene.height)).encode(), digest_size=6)
    labels = scene.labels
    in_boxes = labels.polygons.clip(labels.boxes[:, None, :2], labels.boxes[:, None, 2:])
    for values in (in_boxes.round(2), labels.classes, labels.difficulty):
        digest.update((values.astype("<f4") + 0).tobytes())  # + 0 turns -0 into 0
    if scene.source.name:  # a mix also says how its scenes are to be taught
        digest.update(repr((scene.source.weight, scene.source.zoom, sorted(scene.labelled_classes or ()))).encode())
    return digest.hexdigest()


def change_in_scenes(before: list[str], now: list[str]) -> str | None:
    """What makes `now` other data than `before`. A few scenes may go, since a damaged image has to."""
    added, gone = (Counter(now) - Counter(before)).total(), (Counter(before) - Counter(now)).total()
    if added or gone > max(1, _SHARE_THAT_MAY_GO * len(before)):
        return f"{added:,} of its scenes are new or relabelled, and {gone:,} are gone or relabelled"
    return None


def count_shared_images(test: Dataset, train: Dataset) -> int:
    """How many of the test images are training images, or copies of them."""
    sizes = [[(scene, scene.image.stat().st_size) for scene in d.scenes if scene.image] for d in (test, train)]
    in_both = {size for _, size in sizes[0]} & {size for _, size in sizes[1]}
    tested, trained = ([(fingerprint(s.image), s) for s, size in own if s.image and size in in_both] for own in sizes)
    copies = defaultdict(list)
    for content, scene in trained:
        copies[content].append(scene)
    return sum(any(_share_ground(scene, copy) for copy in copies[content]) for content, scene in tested)


def _share_ground(first: Scene, second: Scene) -> bool:
    """Of two scenes of one image."""
    return first.area is None or second.area is None or first.area.intersection(second.area).area > 1
