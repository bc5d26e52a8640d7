"""A dataset says nothing about the classes that it does not label."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.utils.events import EventStorage
from PIL import Image
from support import GUIDED, iou, precision_and_recall, targets, tiny_config

from efpn_d2 import Trainer, UserError
from efpn_d2.engine.models import load_network
from efpn_d2.formats.catalog import open_dataset
from efpn_d2.modeling.inputs import image_tensor
from efpn_d2.modeling.matching import IGNORED


@pytest.fixture
def halves(synthetic):
    """The same scenes twice: each object is labelled in one copy and unlabelled in the other."""
    for name, classes in {"one": ("plane", "vehicle"), "two": ("storage-tank", "tennis-court")}.items():
        for path in Path(shutil.copytree(synthetic / "train", name), "labelTxt").iterdir():
            path.write_text("\n".join(line for line in path.read_text().splitlines() if line.split()[8] in classes))
    return {"DATASETS.TRAIN": ["one", "two"]}


@pytest.mark.parametrize("with_objects", [False, True])
def test_only_a_labelled_object_counts_against_a_class_that_its_dataset_does_not_label(with_objects, synthetic, halves):
    cfg = Trainer(tiny_config(synthetic, settings=halves)).cfg
    model, batches = Trainer.build_model(cfg), iter(Trainer.build_train_loader(cfg))
    from_one = (item for batch in batches for item in batch if "one" in Path(item["file_name"]).parts)
    sample = next(item for item in from_one if (item["instances"].gt_classes != IGNORED).any())
    if not with_objects:
        sample["instances"] = sample["instances"][:0]
    with EventStorage():
        sum(model([sample]).values()).backward()
    labelled = np.isin(cfg.EFPN.CLASSES, ["plane", "vehicle"])
    for layer in (model.roi_heads.box_predictor.cls_score, model.roi_heads.refining_head.class_logits):
        pushed_down = layer.bias.grad[:-1].numpy()
        assert (pushed_down[labelled] != 0).all() and (np.sign(pushed_down[~labelled]) == with_objects).all()


def test_the_first_stage_ignores_what_the_second_takes_for_an_unlabelled_class(trained_run, synthetic):
    cfg, model = load_network(trained_run, {})
    scene = next(scene for scene in open_dataset(synthetic, "val").scenes if 1 in scene.labels.classes)
    told = []
    model.proposal_generator.register_forward_pre_hook(lambda _, inputs: told.append(inputs[2]))
    item = {"image": image_tensor(np.asarray(Image.open(scene.image)), "BGR"), "instances": targets((300, 400), [])}
    model.train().backbone.eval()
    with EventStorage():
        model([item | {"labelled_classes": torch.tensor([name != "storage-tank" for name in cfg.EFPN.CLASSES])}])
    ignored, tanks = told[-1][0].gt_boxes.tensor.detach().numpy(), scene.labels.boxes[scene.labels.classes == 1]
    assert precision_and_recall(tanks, ignored)[1] == 1 and set(told[-1][0].gt_classes.tolist()) == {IGNORED}
    assert all(iou(tanks, box[None]).max() > 0.2 for box in ignored)


def test_every_weight_still_gets_its_gradient(synthetic, halves, caplog):
    trainer = Trainer(
        tiny_config(synthetic, settings=halves | GUIDED | {"EFPN.PRECISION": "bf16", "DATASETS.TEST": []})
    )
    trainer.train()
    assert all(parameter.grad is not None for parameter in trainer.model.parameters())
    assert "one does not label storage-tank, tennis-court" in caplog.text


def test_a_model_that_cannot_keep_them_apart_is_refused(synthetic, halves):
    with pytest.raises(UserError, match="label different classes"):
        Trainer(tiny_config(synthetic, settings=halves | {"MODEL.PROPOSAL_GENERATOR.NAME": "RPN"}))
