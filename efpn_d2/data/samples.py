"""Views as the inputs that a Detectron2 model trains on."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from detectron2.structures import Boxes, Instances

from efpn_d2.core.dataset import Dataset, class_key
from efpn_d2.core.errors import UserError
from efpn_d2.core.geometry import corners
from efpn_d2.core.settings import flatten
from efpn_d2.data.colors import ColorChanges
from efpn_d2.data.sampling import build_view_sampler
from efpn_d2.data.view import Targets
from efpn_d2.images.bands import Rendering, channel_order
from efpn_d2.images.cache import SceneImages
from efpn_d2.modeling.abilities import understands_ignored_boxes, understands_unlabelled_classes
from efpn_d2.modeling.inputs import image_tensor
from efpn_d2.modeling.matching import IGNORED
from efpn_d2.tiling.clipping import clip, shows_enough

Sample = dict[str, Any]
Mapper = Callable[[Sample], Sample]
_COLOR_STREAM, _USER_STREAM = 2, 3  # of random numbers; the view sampler has 0 and 1


class TrainingSamples(torch.utils.data.Dataset[Sample | UserError]):
    """An endless list of model inputs. Sample i depends only on the seed and i.

    Args:
        augmentations: Detectron2's, applied after ours, to the image in INPUT.FORMAT and to its boxes.
        mapper: takes each finished sample, with "image", "instances" and "file_name", and gives the one to use.
    """

    def __init__(
        self, cfg: CfgNode, dataset: Dataset, augmentations: Sequence[Any] = (), mapper: Mapper | None = None
    ) -> None:
        self.views = build_view_sampler(cfg, dataset)
        self.images = SceneImages(Rendering.from_config(flatten(cfg)))
        augment = cfg.EFPN.AUGMENT
        self.colors = ColorChanges(
            augment.COLOR, augment.BAND_SHUFFLE, augment.GREY_INVERSION, augment.TINT, augment.GREYING, augment.BLUR
        )
        self.format = cfg.INPUT.FORMAT
        self.with_polygons = cfg.EFPN.ORIENTED is True
        self.with_frames = cfg.MODEL.AERIAL_HEADS.LABEL_OFFSET
        self.class_keys = [class_key(name) for name in dataset.classes]
        self.stays_upright = np.isin(self.class_keys, [class_key(str(name)) for name in cfg.EFPN.UPRIGHT_CLASSES])
        self.augmentations, self.mapper = list(augmentations), mapper
        self.keep_ignored = understands_ignored_boxes(cfg)
        if dataset.partly_labelled and not understands_unlabelled_classes(cfg):
            raise UserError(
                "The datasets in DATASETS.TRAIN label different classes, and this model would learn each one's "
                "objects as background in the others. Use AerialRCNN with AerialRPN or GuidedAnchoringRPN, and "
                "AerialROIHeads."
            )

    def __getitem__(self, index: int) -> Sample | UserError:
        view = self.views[index]
        try:
            pixels = view.pixels(self.images)
        except UserError as error:
            return error  # raised in a worker, it would come back with a traceback in its message
        pixels = self.colors.apply(pixels, np.random.default_rng([self.views.seed, _COLOR_STREAM, index]))
        targets = view.targets(self.views.min_visible)
        sample: Sample = {"file_name": str(view.scene.image)}
        if view.scene.labelled_classes is not None:
            sample["labelled_classes"] = torch.tensor([key in view.scene.labelled_classes for key in self.class_keys])
        if not (self.augmentations or self.mapper):
            return sample | self._as_tensors(pixels, targets, view.scene.oriented)
        with _seeded([self.views.seed, _USER_STREAM, index]):
            sample |= self._as_tensors(*self._augment(pixels, targets, view.scene.oriented), view.scene.oriented)
            return self.mapper(sample) if self.mapper else sample

    def _augment(self, rgb: np.ndarray, targets: Targets, oriented: bool) -> tuple[np.ndarray, Targets]:
        order = channel_order(rgb.shape[2], self.format)
        augmented = T.AugInput(rgb[..., order].copy(), boxes=targets.boxes)
        transforms = T.AugmentationList(self.augmentations)(augmented)

        def moved(polygons: np.ndarray) -> np.ndarray:
            points = polygons.reshape(-1, 2).copy()  # Detectron2's transforms write to them
            return transforms.apply_coords(points).reshape(-1, 4, 2) if len(points) else polygons

        height, width = augmented.image.shape[:2]
        polygons = moved(targets.polygons) if oriented else corners(augmented.boxes)
        limits = moved(corners(targets.boxes)) if oriented else None
        pieces = clip(polygons, np.array([[0, 0, width, height]], float), limits)
        ignored = targets.ignored[pieces.object] | ~shows_enough(pieces.share, self.views.min_visible)
        shown = polygons[pieces.object] if oriented else corners(pieces.boxes)
        origin, right, down = transforms.apply_coords(np.array([[0.0, 0.0], [1.0, 0.0], [0.0, 1.0]]))
        from_scene = np.stack([right - origin, down - origin], axis=1) @ targets.from_scene[pieces.object]
        classes = targets.classes[pieces.object]
        return augmented.image[..., order], Targets(pieces.boxes, shown, classes, ignored, from_scene)

    def _as_tensors(self, rgb: np.ndarray, targets: Targets, oriented: bool) -> Sample:
        instances = Instances(
            rgb.shape[:2],
            gt_boxes=Boxes(torch.tensor(targets.boxes, dtype=torch.float32)),
            gt_classes=torch.as_tensor(np.where(targets.ignored, IGNORED, targets.classes)),
        )
        if self.with_polygons:
            instances.gt_polygons = torch.tensor(targets.polygons, dtype=torch.float32)
            instances.gt_oriented = torch.as_tensor(self.stays_upright[targets.classes] | oriented)
        if self.with_frames:
            instances.gt_from_scene = torch.tensor(targets.from_scene, dtype=torch.float32)
        if not self.keep_ignored:
            instances = instances[instances.gt_classes != IGNORED]
        return {"image": image_tensor(rgb, self.format), "instances": instances}


@contextmanager
def _seeded(entropy: list[int]) -> Iterator[None]:
    """Users' code draws from the global generators. Seeding them for each sample keeps a resumed run exact."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
