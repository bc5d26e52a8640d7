import json
import os
import pickle
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.modeling import build_backbone, build_model
from support import GUIDED, hub_file, put, tiny_config
from torch import nn

from efpn_d2 import Trainer, UserError, load_config, load_pretrained
from efpn_d2.weights.reading import read_weights
from efpn_d2.weights.writing import write_model

R50 = ["MODEL.RESNETS.DEPTH", 50, "MODEL.RESNETS.RES2_OUT_CHANNELS", 256]
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def loaded(config, weights, *overrides):
    cfg = load_config(config, ["MODEL.DEVICE", "cpu", "MODEL.WEIGHTS", weights, *overrides])
    model = build_model(cfg).eval()
    load_pretrained(model, cfg)
    return model


@torch.no_grad()
def assert_same_features(model, source):
    """Each gets the same picture, prepared in its own way."""
    rgb = torch.randint(255, (3, 64, 96), generator=torch.Generator().manual_seed(0)).float()
    x = source.maxpool(source.bn1(source.conv1(((rgb / 255 - MEAN) / STD)[None])).relu())
    ours = model.backbone.bottom_up(model.preprocess_image([{"image": rgb.flip(0)}]).tensor)
    for layer, stage in ((source.layer1, "res2"), (source.layer2, "res3"), (source.layer3, "res4")):
        x = layer(x)
        assert (ours[stage] - x).norm() < 1e-4 * x.norm()


def scrambled(model):
    for name, value in model.state_dict().items():
        if value.ndim == 1:
            value.uniform_(*((0.2, 0.6) if name.endswith("weight") else (0.5, 1.5) if "var" in name else (-0.2, 0.2)))
    return model.eval()


@pytest.mark.parametrize(
    ("name", "keys"), [("resnet18.a1_in1k", []), ("resnet50.a1_in1k", [*R50, "MODEL.PIXEL_STD", [1, 1, 1]])]
)
def test_hugging_face_weights_give_timms_features(name, keys, caplog):
    path = hub_file(f"timm/{name}")
    model = loaded("Base-EFPN-lite.yaml", f"timm/{name}", *keys)
    assert_same_features(model, timm.create_model(name, checkpoint_path=path).eval())
    (line,) = (record.message for record in caplog.records if record.name.startswith("efpn_d2"))
    assert "trunk (" in line and "Starting fresh: pyramid, proposal_generator, box_head, box_predictor" in line


def test_torchvision_resnext_101_gives_its_features():
    source = scrambled(torchvision.models.resnext101_32x8d())
    torch.save(source.state_dict(), "x101.pth")
    assert_same_features(loaded("Base-EFPN.yaml", "x101.pth"), source)


def test_detectron2s_x101_checkpoint_gives_its_features():
    cfg = load_config("Base-EFPN.yaml")
    stock = get_cfg()
    stock.MODEL.RESNETS = cfg.MODEL.RESNETS
    stock.MODEL.BACKBONE.NAME = "build_resnet_fpn_backbone"
    stock.MODEL.RESNETS.OUT_FEATURES = stock.MODEL.FPN.IN_FEATURES = ["res2", "res3", "res4", "res5"]
    source = scrambled(build_backbone(stock))
    arrays = OrderedDict((f"backbone.{name}", value.numpy()) for name, value in source.state_dict().items())
    with open("model_final.pkl", "wb") as file:  # noqa: PTH123
        pickle.dump({"model": arrays, "__author__": "Detectron2 Model Zoo"}, file)
    x = torch.randn(1, 3, 64, 64)
    with torch.no_grad():
        assert (
            loaded("Base-EFPN.yaml", "model_final.pkl").backbone.bottom_up(x)["res4"].equal(source.bottom_up(x)["res4"])
        )


def test_msras_caffe2_weights_load_as_detectron2_loads_them(tmp_path):
    settings = {"MODEL.RESNETS.NORM": "FrozenBN", "MODEL.WEIGHTS": "R-50.pkl"}
    cfg = tiny_config(settings=settings | {"MODEL.RESNETS.STRIDE_IN_1X1": True})
    ours, theirs = build_model(cfg), build_model(cfg)
    renames = {"stem.conv1.norm": "res_conv1_bn", "stem.": "", "conv1.norm": "branch2a_bn", "shortcut": "branch1"}
    renames |= {".conv1": ".branch2a", "conv2": "branch2b", "conv3": "branch2c", "norm": "bn", ".": "_"}
    blobs = {"conv1_b": torch.randn(16).numpy()}
    for name, value in ours.backbone.bottom_up.state_dict().items():
        if "running" not in name:
            name = name.replace("norm.weight", "norm.s").replace("bias", "b").replace("weight", "w")
            for old, new in renames.items():
                name = name.replace(old, new)
            blobs[name] = torch.randn_like(value).numpy()
    (tmp_path / "R-50.pkl").write_bytes(pickle.dumps(blobs, protocol=2))
    load_pretrained(ours, cfg)
    DetectionCheckpointer(theirs).load("R-50.pkl")
    torch.testing.assert_close(ours.backbone.bottom_up.state_dict(), theirs.backbone.bottom_up.state_dict())
    with pytest.raises(UserError, match="STRIDE_IN_1X1 True"):
        load_pretrained(ours, tiny_config(settings=settings))


def test_a_zoo_checkpoint_without_statistics_is_filled_in_as_detectron2_does(tmp_path):
    cfg = tiny_config(settings={"MODEL.RESNETS.NORM": "FrozenBN", "MODEL.EFPN.NORM": "GN", "MODEL.WEIGHTS": "zoo.pkl"})
    ours, theirs = scrambled(build_model(cfg)), scrambled(build_model(cfg))
    arrays = {name: value.numpy() for name, value in build_model(cfg).state_dict().items() if "running" not in name}
    (tmp_path / "zoo.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"}))
    load_pretrained(ours, cfg)
    DetectionCheckpointer(theirs).load("zoo.pkl")
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_every_part_that_fits_loads_from_detectron2s_own_checkpointer(caplog):
    source = build_model(tiny_config())
    DetectionCheckpointer(source, ".").save("stock", iteration=np.int64(3))
    cfg = tiny_config(settings={"MODEL.WEIGHTS": "stock.pth", "MODEL.ROI_HEADS.NUM_CLASSES": 3})
    model = build_model(cfg)
    load_pretrained(model, cfg)
    assert "Starting fresh: box_predictor, class_logits." in caplog.text
    torch.testing.assert_close(model.backbone.state_dict(), source.backbone.state_dict())


def test_the_trunks_shape_follows_from_its_weights_and_resumes(synthetic):
    source = scrambled(torchvision.models.resnext50_32x4d())
    torch.save(source.state_dict(), "x50.pth")
    keys = ["MODEL.WEIGHTS", "x50.pth", "DATASETS.TRAIN", synthetic, "OUTPUT_DIR", "run", "SOLVER.MAX_ITER", 1]
    cfg = load_config(
        "Base-EFPN-lite.yaml", [*keys, "EFPN.CROPS.SIZE", 64, "MODEL.DEVICE", "cpu", "EFPN.TEST.INT8", False]
    )
    trainer = Trainer(cfg)
    trainer.resume_or_load()
    assert_same_features(trainer.model, source)
    trainer.train()
    Trainer(cfg).resume_or_load()
    with pytest.raises(UserError, match=r"needs MODEL.RESNETS.DEPTH 50 .*RES2_OUT_CHANNELS 256"):
        load_pretrained(build_model(cfg), cfg)


def test_a_first_download_and_a_registered_coco_file_print_nothing():
    torch.save({"model": {}}, "w.pth"), put("a.png")
    image = {"id": 1, "file_name": "a.png", "width": 200, "height": 100}
    put("a.json", json.dumps({"images": [image], "annotations": [], "categories": [{"id": 1, "name": "ship"}]}))
    code = """if True:
        import http.server, threading
        from detectron2.data.datasets import register_coco_instances
        from efpn_d2.data.datasets import read_dataset
        from efpn_d2.weights.reading import read_weights
        server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        read_weights(f"http://127.0.0.1:{server.server_port}/w.pth")
        register_coco_instances("mine", {}, "a.json", ".")
        read_dataset("mine", "val")
    """
    environment = os.environ | {"FVCORE_CACHE": "cache", "no_proxy": "127.0.0.1"}
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, env=environment)
    assert "GET /w.pth" in result.stderr and "Traceback" not in result.stderr


@pytest.fixture
def resnet18():
    source = scrambled(torchvision.models.resnet18())
    torch.save(source.state_dict(), "r18.pth")
    return source


def test_a_group_norm_trunk_takes_only_the_convolutions(resnet18, caplog):
    model = loaded("Base-EFPN-lite.yaml", "r18.pth", "MODEL.RESNETS.NORM", "GN", "MODEL.BACKBONE.FREEZE_AT", 0)
    trunk = model.backbone.bottom_up
    assert trunk.res4[1].conv2.weight.equal(resnet18.layer3[1].conv2.weight)
    assert all((norm.weight == 1).all() for norm in trunk.modules() if isinstance(norm, nn.GroupNorm))
    assert "Starting fresh: trunk GroupNorm" in caplog.text


@pytest.mark.parametrize(
    ("weights", "keys", "message"),
    [
        ("absent.pth", [], "no weights file absent.pth"),
        ("r18.pth", ["MODEL.RESNETS.DEPTH", 34], "does not hold this trunk"),
        ("r18.pth", R50, "does not hold this trunk"),
        ("r18.pth", ["MODEL.PIXEL_MEAN", [0, 0, 0]], "needs MODEL.PIXEL_MEAN"),
        ("r18.pth", ["MODEL.RESNETS.NORM", "GN"], "FREEZE_AT 0"),
    ],
)
def test_weights_that_would_not_work_are_refused(resnet18, weights, keys, message):
    with pytest.raises(UserError, match=message):
        loaded("Base-EFPN-lite.yaml", weights, *keys)


def test_a_deeper_or_differently_strided_trunk_is_refused():
    torch.save(torchvision.models.resnet34().state_dict(), "r34.pth")
    torch.save(torchvision.models.resnet50().state_dict(), "r50.pth")
    with pytest.raises(UserError, match="does not hold this trunk"):
        loaded("Base-EFPN-lite.yaml", "r34.pth")
    with pytest.raises(UserError, match="STRIDE_IN_1X1 False"):
        loaded("Base-EFPN-lite.yaml", "r50.pth", *R50, "MODEL.RESNETS.STRIDE_IN_1X1", True)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("code-ran",)


@pytest.mark.parametrize("name", ["a.pkl", "a.pth", "a.safetensors"])
def test_loading_weights_runs_no_code(name, tmp_path):
    if name == "a.pth":
        torch.save({"model": MakesAFolder()}, name)
    else:
        (tmp_path / name).write_bytes(pickle.dumps({"model": MakesAFolder()}))
    with pytest.raises(UserError, match="holds more than tensors"):
        read_weights(name)
    assert not (tmp_path / "code-ran").exists()


def test_a_file_from_a_later_release_says_so():
    torch.save({"model": {}, "efpn_config": "", "efpn_format_version": "2"}, "later.pth")
    with pytest.raises(UserError, match="newer efpn_d2"):
        read_weights("later.pth")


@pytest.mark.parametrize(
    ("keys", "fresh"),
    [
        ([], "nothing"),
        (["MODEL.ANCHOR_GENERATOR.SIZES", [[9]]], "nothing"),
        (["MODEL.GUIDED_ANCHORING.SIGMA", 4], "proposal_generator"),
        (["MODEL.GUIDED_ANCHORING.SHAPES_FROM_ANCHORS", True], "proposal_generator"),
    ],
)
def test_a_guided_head_is_kept_if_the_anchors_that_it_uses_are_the_same(keys, fresh, caplog):
    cfg = tiny_config(settings=GUIDED | {"MODEL.WEIGHTS": "", "EFPN.CLASSES": ["a"], "MODEL.ROI_HEADS.NUM_CLASSES": 1})
    write_model(Path("guided.safetensors"), cfg, build_model(cfg).state_dict())
    loaded("guided.safetensors", "guided.safetensors", *keys)
    assert f"Starting fresh: {fresh}." in caplog.text
