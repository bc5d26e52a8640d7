"""Whatever lies in a dataset's folder is read, counted in the summary, or refused for the true reason."""

import shutil
from pathlib import Path

import pytest
from support import contents, put, tiny_config

from efpn_d2 import Trainer, UserError
from efpn_d2.formats import dota
from efpn_d2.formats.catalog import open_dataset

YOLO, DOTA = "0 0.2 0.2 0.2 0.2\n", "20 10 60 10 60 30 20 30 ship 0\n"
SHIP = [("ship", [20, 10, 60, 30])]


def yolo(*names, images="d/images", labels="d/labels"):
    for name in names:
        put(f"{images}/{name}.jpg"), put(f"{labels}/{name}.txt", YOLO)


def test_a_data_yaml_overrules_a_stale_class_list():
    for split in ("train", "valid"):
        yolo(split, images=f"d/{split}/images", labels=f"d/{split}/labels")
    put("d/train/labels/classes.txt", "dog\nperson\n")
    put("d/data.yaml", "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 1\nnames: [ship]")
    assert contents("d", "train") == contents("d/train") == {"train": SHIP} and contents("d", "val") == {"valid": SHIP}
    assert open_dataset("d").summary().endswith("2 objects in 1 classes; listed splits that are missing: 1.")


def test_a_data_yaml_gives_the_splits_of_a_flat_folder():
    yolo("a", "b", "c", "unlisted")
    put("d/train.txt", "./images/a.jpg\n./images/b.jpg\n./images/gone.jpg"), put("d/val.txt", "./images/c.jpg")
    put("d/data.yaml", "train: train.txt\nval: val.txt\nnames: [ship]")
    assert list(contents("d", "train")) == ["a", "b"] and list(contents("d", "val")) == ["c"]
    assert "listed images that are missing left out: 1; other images not read: 1" in open_dataset("d").summary()


@pytest.mark.parametrize(
    "text",
    [
        "path: sets/d\ntrain: images/train",  # from the working folder
        "train: lists/train.txt",  # whose lines are too
        "path: /content/on/colab\ntrain: images/train",
        "path: .\ntrain: cvat.txt",
    ],
)
def test_a_data_yaml_as_ultralytics_and_cvat_read_it(text):
    yolo("a", images="sets/d/images/train", labels="sets/d/labels/train")
    put("sets/d/lists/train.txt", "sets/d/images/train/a.jpg"), put("sets/d/cvat.txt", "data/images/train/a.jpg")
    put("sets/d/data.yaml", f"{text}\nnc: 2")
    assert contents("sets/d", "train") == contents("sets/d/data.yaml") == {"a": [("class_0", SHIP[0][1])]}
    assert open_dataset("sets/d").classes == ("class_0", "class_1")


def test_a_yaml_file_does_not_make_other_labels_yolos():
    put("d/train/images/a.jpg"), put("d/train/labelTxt/a.txt", DOTA), put("d/notes.yaml", "- not a mapping")
    assert contents("d") == {"a": SHIP}
    put("d/data.yaml", "train: train/images\nnames: [ship]")
    assert contents("d") == {"a": SHIP}


def test_two_links_to_one_folder_are_both_followed():
    yolo("a", images="d/images/train", labels="d/labels/train")
    Path("d/images/val").symlink_to("train"), Path("d/labels/val").symlink_to("train")
    assert list(contents("d", "val")) == ["a"]


def test_cvats_darknet_export():
    yolo("a", images="d/obj_train_data", labels="d/obj_train_data")
    put("d/obj.names", "ship"), put("d/obj.data", "classes = 1"), put("d/train.txt", "data/obj_train_data/a.jpg")
    assert contents("d") == contents("d", "train") == {"a": SHIP}


def test_yolo_pose_labels_give_their_boxes():
    put("d/images/a.jpg"), put("d/labels/a.txt", "0 0.2 0.2 0.2 0.2 .1 .1 .3 .3")
    put("d/data.yaml", "train: images\nkpt_shape: [2, 2]\nnames: [ship]")
    assert contents("d") == {"a": SHIP}


def test_stray_yolo_labels_are_read_or_counted():
    yolo("a"), put("d/images/b.jpg"), put("d/labels/b.jpg.txt", YOLO), put("d/labels/zz.txt", YOLO)
    put("d/labels/classes.txt", "ship")
    assert contents("d") == {"a": SHIP, "b": SHIP}
    assert open_dataset("d").summary().endswith("; label files with no image left out: 1.")


def test_our_own_pictures_and_hidden_folders_are_no_scenes(efpn):
    yolo("a"), put("d/images/a.preview.jpg"), put("d/images/.ipynb_checkpoints/a-checkpoint.jpg")
    assert efpn("inspect", "d", "--out", "d/images")[0] == 0
    assert list(contents("d")) == ["a"] and ";" not in open_dataset("d").summary()


def test_subfolders_and_linked_folders_are_read():
    for name in ("a", "part2/b"):
        put(f"d/images/{name}.jpg"), put(f"d/labelTxt/{name}.txt", DOTA)
    put("elsewhere/c.jpg"), put("d/labelTxt/c.txt", DOTA)
    Path("d/images/linked").symlink_to(Path("elsewhere").resolve())
    Path("d/images/loop").symlink_to(Path("d/images").resolve())
    assert contents("d") == {"a": SHIP, "b": SHIP, "c": SHIP}


def test_images_and_labels_that_no_reader_took_are_counted():
    put("d/images/a.jpg"), put("d/labelTxt/a.txt", DOTA), put("d/more/b.jpg"), put("d/more/b.csv", "1,2")
    assert "other .csv files named after images not read: 1; other images not read: 1" in open_dataset("d").summary()


def test_an_empty_export_is_counted():
    put("d/a.jpg"), put("d/annotations.xml", "")
    assert "no labels; JSON or XML files that are empty, or in no format that we read: 1" in open_dataset("d").summary()


def test_spellings_that_look_alike_are_one_class():
    names = ("caf\u00e9", "cafe\u0301", "CAFÉ.", "ｃａｆé")
    put("d/a.jpg"), put("d/a.txt", "".join(DOTA.replace("ship", name) for name in names))
    assert open_dataset("d").classes == ("café",)


def test_split_folders_inside_the_image_folder_stay_apart():
    for split in ("train", "val"):
        put(f"d/images/{split}/1.jpg"), put(f"d/labelTxt/{split}/1.txt", DOTA.replace("ship", split))
    assert [open_dataset("d", split).classes for split in ("train", "val")] == [("train",), ("val",)]


@pytest.mark.parametrize("folder", ["annfiles", "labels", "labelTxt"])
def test_dota_labels_under_other_names(folder):
    put("d/images/a.png"), put(f"d/{folder}/a.txt", DOTA)
    assert contents("d") == {"a": SHIP}


@pytest.mark.parametrize("split", ["train", "val"])
def test_dota_v1_0_as_it_unpacks(split, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", ".")
    (
        put(f"DOTA/{split}/images/part1/P1.png"),
        put(f"DOTA/{split}/labelTxt-v1.0/labelTxt/P1.txt", "5 0 9 5 5 9 0 5 ship 0"),
    )
    put(f"DOTA/{split}/labelTxt-v1.0/{split.title()}_Task2_gt/P1.txt", "0 0 9 0 9 9 0 9 ship 0")
    for dataset in (open_dataset(f"dota_v1.0_{split}"), open_dataset("DOTA", split)):
        assert dataset.scenes[0].labels.polygons.tolist() == [[[5, 0], [9, 5], [5, 9], [0, 5]]]


def test_the_split_taken_is_named_and_one_that_is_not_there_is_refused(synthetic):
    assert "(DOTA, val split): 3 scenes" in open_dataset(synthetic, "val").summary()
    assert len(open_dataset(f"{synthetic}:all", "val").scenes) == 43
    with pytest.raises(UserError, match=r"has no test split.*: train, val"):
        open_dataset(f"{synthetic}:test")
    with pytest.raises(UserError, match="has no splits"):
        open_dataset(f"{synthetic}/train:test")


def test_a_val_split_that_copies_train_is_warned_of(synthetic, caplog):
    shutil.copytree(synthetic / "val", "d/train"), shutil.copytree(synthetic / "val", "d/val")
    Trainer(tiny_config("d"))
    assert "3 test scenes are also training scenes" in caplog.text


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_an_image_that_was_cut_short_is_found_before_training(suffix, efpn):
    content = put(f"d/a.{suffix}").read_bytes()
    put(f"d/a.{suffix}", content[: len(content) // 2]), put("d/a.txt", DOTA)
    status, output = efpn("inspect", "d")
    assert status == 1 and f"a.{suffix}: the file is cut short" in output


def test_a_cameras_data_after_the_end_of_a_jpeg_is_no_damage():
    put("d/a.jpg", put("d/a.jpg").read_bytes() + b"camera data" * 99), put("d/a.txt", DOTA)
    assert contents("d") == {"a": SHIP}


@pytest.mark.parametrize("splits", [True, False])
def test_a_run_parses_each_label_file_once(synthetic, monkeypatch, splits):
    parsed, parse = [], dota.parse
    monkeypatch.setattr(dota, "parse", lambda path: parsed.append(path) or parse(path))
    settings = {"TEST.EVAL_PERIOD": 2, "EFPN.TEST.SCALES": []}
    Trainer(tiny_config(synthetic if splits else synthetic / "val", settings=settings)).train()
    assert len(parsed) == len(set(parsed)) == (43 if splits else 3)
