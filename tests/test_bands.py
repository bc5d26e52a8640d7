"""Images with other bands than red, green and blue."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage
from support import (
    LEARNING,
    hub_file,
    on_ground,
    precision_and_recall,
    put_geotiff,
    put_vectors,
    tiny_config,
)

from efpn_d2 import Detector, Trainer, UserError
from efpn_d2.images.bands import Rendering
from efpn_d2.images.opening import open_image
from efpn_d2.images.survey import bands_in_all
from efpn_d2.weights.layouts import STEM
from efpn_d2.weights.reading import read_weights

NOISE = np.random.default_rng(0).integers(1, 255, (64, 64, 8), np.uint8)
HALF_CLEAR = np.dstack([NOISE[..., :3], 255 * (NOISE[..., 3] > 100).astype(np.uint8)])


def hidden_objects(seed, side=400):
    """Textured ground, and squares that only band 4 shows."""
    random = np.random.default_rng(seed)
    pixels = ndimage.gaussian_filter(random.normal(100, 150, (side, side, 4)), (2, 2, 0)).clip(1, 255).astype(np.uint8)
    starts = np.mgrid[20 : side - 60 : 80, 20 : side - 60 : 80].reshape(2, -1).T + random.integers(0, 30, (1, 2))
    boxes = np.hstack([starts, starts + 28])
    for x0, y0, x1, y1 in boxes:
        pixels[y0:y1, x0:x1, 3] = 230
    return pixels, boxes


@pytest.mark.parametrize(
    ("images", "bands"),
    [
        ([NOISE[..., :4]], [1, 2, 3, 4]),  # which GDAL calls alpha
        ([HALF_CLEAR], []),
        ([NOISE.astype(np.uint16)], [1, 2, 3, 4, 5, 6, 7, 8]),
        ([NOISE[..., :2].astype(np.float32)], [1, 2]),
        ([NOISE[..., :1]], []),
        ([NOISE[..., :4], NOISE[..., :3]], []),
    ],
)
def test_every_band_of_data_is_used(images, bands):
    assert bands_in_all([put_geotiff(f"{n}.tif", pixels) for n, pixels in enumerate(images)]) == bands


def test_a_fourth_band_that_is_read_masks_nothing_and_is_resized_like_the_others():
    pixels = np.dstack([NOISE[..., :3], NOISE[..., 0] * (NOISE[..., 1] > 100)])
    with open_image(put_geotiff("a.tif", pixels), Rendering((1, 2, 3, 4))) as image:
        assert (image.read((0, 0, 64, 64), (64, 64)) == pixels).all()
        smaller = image.read((0, 0, 64, 64), (20, 20))
    assert (smaller[..., :3] == open_image(pixels[..., :3]).overview(20)).all()
    assert (smaller[..., 3] == open_image(pixels[..., 3]).overview(20)[..., 0]).all()


@pytest.mark.slow
def test_a_class_that_shows_only_in_band_4_is_learnt_and_exported(efpn, caplog):
    pixels, boxes = hidden_objects(0)
    put_geotiff("d/a.tif", pixels), put_vectors("d/a.gpkg", on_ground(boxes))
    quick = {"SOLVER.MAX_ITER": 130, "EFPN.CROPS.SIZE": 96, "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 32}
    Trainer(tiny_config("d", settings=LEARNING | quick | {"DATASETS.TEST": []})).train()
    assert "The model reads bands 1, 2, 3, 4" in caplog.text
    assert efpn("export", "--model", "run", "--out", "model.onnx")[0] == 0
    pixels, boxes = hidden_objects(1)
    for model in ("run", "model.onnx"):
        found = Detector(model, score=None)(put_geotiff("new.tif", pixels))
        assert min(precision_and_recall(boxes, found.boxes[: len(boxes)])) >= 0.9
    with pytest.raises(UserError, match="Band 4 was asked for, but the image has 3"):
        Detector("run")(pixels[..., :3])
    with pytest.raises(UserError, match="The model takes 4 bands"):
        Detector("run", bands=[3, 2, 1])


@pytest.mark.parametrize("weights", ["builtin", "timm/convnext_atto.d2_in1k"])
def test_pretrained_first_layers_are_adapted_and_trained(weights):
    hub_file(weights)
    pixels, boxes = hidden_objects(0, 200)
    put_geotiff("d/a.tif", np.dstack([pixels, pixels]).astype(np.uint16) * 9), put_vectors("d/a.gpkg", on_ground(boxes))
    changes = {"MODEL.WEIGHTS": weights, "DATASETS.TEST": [], "MODEL.BACKBONE.FREEZE_AT": 2, "SOLVER.MAX_ITER": 1}
    trainer = Trainer(tiny_config("d", settings=changes | {"MODEL.RESNETS.NORM": "FrozenBN"}))
    trainer.resume_or_load(resume=False)
    first = next(trainer.network.backbone.bottom_up.parameters())
    assert first.shape[1] == 8 and first.requires_grad
    if weights == "builtin":
        grey, stored = torch.rand(1, 1, 16, 16), read_weights(weights).tensors[f"backbone.bottom_up.{STEM}"].float()
        answers = F.conv2d(grey.expand(1, 8, 16, 16), first), F.conv2d(grey.expand(1, 3, 16, 16), stored)
        torch.testing.assert_close(*answers, atol=1e-4, rtol=1e-4)
    trainer.train()
