"""The backbone in other people's Detectron2 projects, and other people's trunks under the pyramid."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.engine import DefaultPredictor, DefaultTrainer
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone, build_model
from detectron2.utils.env import seed_all_rng
from support import LEARNING, ROOT, hub_file, put, tiny_config
from torch import nn

from efpn_d2 import Detector, Trainer, UserError, convert_weights, load_config, load_pretrained, optimize_for_inference
from efpn_d2.data.registry import as_record
from efpn_d2.formats.catalog import open_dataset
from efpn_d2.weights.reading import read_weights

CONVNEXT = "timm/convnext_atto.d2_in1k"
AFTER_THE_SNIPPETS = """
assert results["bbox"]["AP50"] > 55, results
assert len(found[found.scores > 0.5]) >= 5
assert list(model.backbone.output_shape()) == ["p2", "p3", "p4", "p5", "p6"]
"""


@pytest.mark.slow
def test_the_snippets_in_the_docs_run(synthetic, trained_run):
    hub_file("timm/resnet18.a1_in1k")
    shutil.copytree(synthetic, "path/to/data"), shutil.copytree(trained_run, "output/mine")
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs/embedding.md").read_text(), re.DOTALL)
    result = subprocess.run(
        [sys.executable, put("page.py", "".join(snippets) + AFTER_THE_SNIPPETS)], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert len(snippets) == 4 and Path("output/stock/picture.jpg").exists()


STOCK_HEADS = {
    "MODEL.META_ARCHITECTURE": "GeneralizedRCNN",
    "MODEL.PROPOSAL_GENERATOR.NAME": "RPN",
    "MODEL.ROI_HEADS.NAME": "StandardROIHeads",
    "MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
    "MODEL.ROI_HEADS.NUM_CLASSES": 4,
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 16,
    "MODEL.RETINANET.SCORE_THRESH_TEST": 0.0,
    "TEST.DETECTIONS_PER_IMAGE": 20,
}
RETINANET = {
    "MODEL.META_ARCHITECTURE": "RetinaNet",
    "MODEL.RETINANET.NUM_CLASSES": 4,
    "MODEL.EFPN.EXTRA_LEVELS": 2,
    "MODEL.RETINANET.IN_FEATURES": ["p3", "p4", "p5", "p6"],
    "MODEL.ANCHOR_GENERATOR.SIZES": [[32], [64], [128], [256]],
}


@pytest.fixture
def with_masks(synthetic):
    records = [as_record(scene) for scene in open_dataset(synthetic, "train").scenes]
    for item in (item for record in records for item in record["annotations"]):
        x0, y0, x1, y1 = item["bbox"]
        item["segmentation"] = [[x0, y0, x1, y0, x1, y1]]
    DatasetCatalog.register("with_masks", lambda: records)
    yield "with_masks"
    DatasetCatalog.remove("with_masks"), MetadataCatalog.pop("with_masks", None)


@pytest.mark.parametrize("kind", ["faster", "mask", "retina"])
def test_stock_training_and_prediction_from_our_model_file(kind, trained_run, with_masks):
    seed_all_rng(0)  # DefaultTrainer does not, and the fresh heads would depend on which tests ran before
    start = trained_run / "model.safetensors"
    settings = STOCK_HEADS | (RETINANET if kind == "retina" else {}) | {"MODEL.WEIGHTS": start, "SOLVER.BASE_LR": 1e-6}
    cfg = tiny_config(with_masks, settings=settings | {"DATASETS.TEST": [], "INPUT.MIN_SIZE_TRAIN": [150]})
    cfg.MODEL.MASK_ON = kind == "mask"
    cfg.MODEL.WEIGHTS = convert_weights(cfg, "run/start.pth")
    trainer = DefaultTrainer(cfg)
    trainer.resume_or_load(resume=False)
    trainer.train()
    pyramid = "backbone.outputs.0.weight"
    torch.testing.assert_close(
        trainer.model.state_dict()[pyramid], read_weights(start).tensors[pyramid], atol=1e-4, rtol=0
    )

    cfg.MODEL.WEIGHTS = "run/model_final.pth"
    predictor, image = DefaultPredictor(cfg), np.random.default_rng(0).integers(255, size=(90, 130, 3), dtype=np.uint8)
    plain, expected = predictor.model, predictor(image)["instances"]
    predictor.model = optimize_for_inference(plain, "fp32")
    found = predictor(image)["instances"]
    assert len(found) == 20 and found.has("pred_masks") == (kind == "mask")
    torch.testing.assert_close(found.scores, expected.scores, atol=1e-4, rtol=0)
    predictor.model = optimize_for_inference(plain, "bf16")
    errors = (predictor(image)["instances"].scores - expected.scores).abs()
    assert errors.median() < 0.005 and errors.max() < 0.05  # a near tie in NMS moves every later score up a place


@pytest.mark.parametrize("name", [CONVNEXT, "timm/resnet34.a1_in1k"])
def test_a_timm_trunk_gives_timms_own_features(name):
    source = timm.create_model(name.removeprefix("timm/"), checkpoint_path=hub_file(name)).eval()
    keys = ["MODEL.DEVICE", "cpu", "MODEL.EFPN.TRUNK", name, "MODEL.WEIGHTS", name, "MODEL.PIXEL_MEAN", [9, 99, 9]]
    cfg = load_config("Base-EFPN-lite.yaml", keys)
    model, rgb = build_model(cfg).eval(), torch.randint(255, (3, 64, 96)).float()
    load_pretrained(model, cfg)
    mean, std = (torch.tensor(source.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    with torch.no_grad():
        ours = model.backbone.bottom_up(model.preprocess_image([{"image": rgb.flip(0)}]).tensor)["res4"]
        theirs = source.forward_intermediates(((rgb / 255 - mean) / std)[None], intermediates_only=True)[-2]
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.slow
def test_a_convnext_trunk_learns_at_its_own_rate_and_exports(synthetic, efpn):
    hub_file(CONVNEXT)
    settings = {"MODEL.WEIGHTS": CONVNEXT, "MODEL.BACKBONE.FREEZE_AT": 2, "EFPN.SOLVER.TRUNK_LR_FACTOR": 0.1}
    trainer = Trainer(tiny_config(synthetic, settings=LEARNING | settings | {"SOLVER.MAX_ITER": 200}))
    trunk = trainer.model.backbone.bottom_up.model
    rates = {p: group["initial_lr"] for group in trainer.optimizer.param_groups for p in group["params"]}
    assert {rates.get(p) for p in trunk.stages_0.parameters()} == {None}
    assert [*{rates[p] for p in trunk.stages_2.parameters()}] == pytest.approx([0.0002])
    assert trainer.train()["bbox"]["mAP"] > 85
    assert efpn("export", "--model", "run", "--out", "m.onnx")[0] == 0
    image = synthetic / "val/images/synthetic_val_0.jpg"
    assert Detector("m.onnx")(image).names == Detector("run", overrides=["EFPN.PRECISION", "fp32"])(image).names


def test_a_timm_trunk_brings_its_own_weights(synthetic):
    hub_file(CONVNEXT)
    keys = ["MODEL.EFPN.TRUNK", "timm/convnext_atto", "DATASETS.TRAIN", synthetic, "OUTPUT_DIR", "run"]
    assert Trainer(load_config("Base-EFPN-lite.yaml", keys)).cfg.MODEL.WEIGHTS == CONVNEXT


@pytest.mark.parametrize(
    "trunk", ["timm/no_such_net", "timm/hf-hub:someone/model", "timm/vit_tiny_patch16_224", "resnet"]
)
def test_a_trunk_that_cannot_serve_is_refused(trunk):
    with pytest.raises(UserError, match=trunk.removeprefix("timm/")):
        Trainer.build_model(tiny_config(settings={"MODEL.EFPN.TRUNK": trunk}))


@BACKBONE_REGISTRY.register()
class ThreeConvolutions(Backbone):
    def __init__(self, cfg, input_shape):
        super().__init__()
        self.layers = nn.ModuleList([nn.Conv2d(3, 8, 4, 4), nn.Conv2d(8, 8, 2, 2), nn.Conv2d(8, 8, 2, 2)])

    def forward(self, x):
        return {name: (x := layer(x)) for name, layer in zip("abc", self.layers)}

    def output_shape(self):
        return {name: ShapeSpec(channels=8, stride=4 << i) for i, name in enumerate("abc")}


def test_any_registered_backbone_is_a_trunk(synthetic):
    own = ThreeConvolutions(get_cfg(), None).state_dict()
    torch.save(own, "own.pth")
    settings = {
        "MODEL.EFPN.TRUNK": "ThreeConvolutions",
        "MODEL.EFPN.IN_FEATURES": list("abc"),
        "MODEL.WEIGHTS": "own.pth",
    }
    trainer = Trainer(tiny_config(synthetic, settings=settings | {"EFPN.SOLVER.TRUNK_LR_FACTOR": 0}))
    assert "mAP" in trainer.train()["bbox"]
    torch.testing.assert_close(trainer.model.backbone.bottom_up.state_dict(), own)
