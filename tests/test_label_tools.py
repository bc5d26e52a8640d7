"""Labels as each tool writes them. Every case puts one ship on a 200×100 image."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import shapely
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from support import contents, put

from efpn_d2 import UserError
from efpn_d2.data.datasets import read_dataset
from efpn_d2.formats.catalog import open_dataset
from efpn_d2.formats.outlines import as_polygons
from efpn_d2.images.opening import open_image

SHIP = {"a": [("ship", [20, 10, 60, 30])]}
# An 80×10 box about (100, 50), turned clockwise by the angle of a 3-4-5 triangle. Its right end goes down.
DEGREES = math.degrees(math.atan2(3, 4))
TILTED = [[71, 22], [135, 70], [129, 78], [65, 30]]
SIZE = "<size><width>200</width><height>100</height></size>"
BNDBOX = "<bndbox><xmin>60</xmin><ymin>45</ymin><xmax>140</xmax><ymax>55</ymax></bndbox>"


def voc(shape, size=SIZE):
    return f"<annotation>{size}<object><name>ship</name>{shape}</object></annotation>"


def robndbox(x, y, width, height, angle):
    values = f"<cx>{x}</cx><cy>{y}</cy><w>{width}</w><h>{height}</h><angle>{angle}</angle>"
    return f"<type>robndbox</type><robndbox>{values}</robndbox>"


def coco(file_name="a.png", size=(200, 100), categories=({"id": 1, "name": "ship"},), **annotation):
    image = {"id": 1, "file_name": file_name, "width": size[0], "height": size[1]}
    item = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [20, 10, 40, 20]} | annotation
    return json.dumps({"images": [image], "categories": categories, "annotations": [item]})


def labelme(*shapes, **more):
    listed = [{"label": "ship", "shape_type": kind, "points": points} | more for kind, points in shapes]
    return json.dumps({"version": "5", "shapes": listed, "imagePath": "a.png", "imageWidth": 200, "imageHeight": 100})


def cvat(shapes, more=""):
    meta = "<meta><job><labels><label><name>ship</name><type>any</type></label></labels></job></meta>"
    return (
        f'<annotations>{meta}<image id="0" name="a.png" width="200" height="100">{shapes}</image>{more}</annotations>'
    )


def studio_result(kind="rectanglelabels", region="r1", **value):
    value |= {kind: ["ship"]} if kind.endswith("labels") else {}
    return {"id": region, "type": kind, "original_width": 200, "original_height": 100, "value": value}


def studio(*results, image="/data/upload/4/0a1b2c3d-a.png"):
    return json.dumps([{"id": 1, "data": {"image": image}, "annotations": [{"result": list(results)}]}])


STUDIO_BOX = {"x": 10, "y": 10, "width": 20, "height": 20, "rotation": 0}
CVAT_ROTATION = f"<attributes><attribute><name>rotation</name><value>{DEGREES}</value></attribute></attributes>"
FOUR_CORNERS = "".join(f"<x{i}>{x}</x{i}><y{i}>{y}</y{i}>" for i, (x, y) in enumerate(TILTED, start=1))
LABELME_XML = "<polygon><pt><x>60</x><y>45</y></pt><pt><x>140</x><y>55</y></pt></polygon>"
TILTED_FILES = {
    "rolabelimg": ("a.xml", voc(robndbox(100, 50, 80, 10, math.radians(DEGREES)))),
    "ssdd": ("a.xml", voc(f"<rotated_bndbox>{FOUR_CORNERS}</rotated_bndbox>")),
    "cvat voc": ("a.xml", voc(BNDBOX + CVAT_ROTATION)),
    "cvat labelme": ("a.xml", voc(f"{LABELME_XML}<attributes>occluded=False, rotation={DEGREES}</attributes>")),
    "cvat coco": ("x.json", coco(bbox=[60, 45, 80, 10], segmentation=[], attributes={"rotation": DEGREES})),
    "cvat": ("x.xml", cvat(f'<box label="ship" xtl="60" ytl="45" xbr="140" ybr="55" rotation="{DEGREES}"/>')),
    "cvat polygon": ("x.xml", cvat('<polygon label="ship" points="71,22;135,70;129,78;65,30"/>')),
    "coco outline": ("x.json", coco(bbox=[65, 22, 70, 56], segmentation=[np.ravel(TILTED).tolist()])),
    "labelme": ("a.json", labelme(("oriented_rectangle", TILTED))),
    "labelme polygon": ("a.json", labelme(("polygon", TILTED))),
    "label studio": ("x.json", studio(studio_result(x=35.5, y=22, width=40, height=10, rotation=DEGREES))),
    "label studio polygon": ("x.json", studio(studio_result("polygonlabels", points=[[x / 2, y] for x, y in TILTED]))),
}


@pytest.mark.parametrize("tool", TILTED_FILES)
def test_a_tilted_box_keeps_its_corners(tool):
    name, text = TILTED_FILES[tool]
    put("d/a.png"), put(f"d/{name}", text)
    dataset = open_dataset("d").with_images()
    np.testing.assert_allclose(dataset.scenes[0].labels.polygons, [TILTED], atol=1e-3)
    assert dataset.oriented and dataset.classes == ("ship",) and ";" not in dataset.summary()


def test_cvats_quarter_turn():
    put("d/images/default/a.png")
    put("d/annotations/instances_default.json", coco(bbox=[60, 45, 80, 10], attributes={"rotation": 90.0}))
    assert contents("d", "val") == {"a": [("ship", [95, 10, 105, 90])]}


OCTAGON = [[30, 10], [50, 10], [60, 15], [60, 25], [50, 30], [30, 30], [20, 25], [20, 15]]
UPRIGHT_FILES = {
    "labelme": ("a.json", labelme(("rectangle", [[60, 30], [20, 10]]))),
    "labelme outline": ("a.json", labelme(("polygon", OCTAGON))),
    "labelme mask": ("a.json", labelme(("mask", [[20, 10], [59, 29]]))),
    "labelme parts": ("a.json", labelme(("polygon", OCTAGON[:3]), ("polygon", OCTAGON[3:]), group_id=0)),
    "cvat ellipse": ("x.xml", cvat('<ellipse label="ship" cx="40" cy="20" rx="10" ry="20" rotation="90"/>')),
    "cvat mask": ("x.xml", cvat('<mask label="ship" rle="0, 800" left="20" top="10" width="40" height="20"/>')),
    "studio ellipse": ("x.json", studio(studio_result("ellipselabels", x=20, y=20, radiusX=10, radiusY=10))),
    "studio bare tool": ("x.json", studio(studio_result("rectangle", **STUDIO_BOX), studio_result("labels"))),
    "studio local file": ("x.json", studio(studio_result(**STUDIO_BOX), image="/data/local-files/?d=my%20set/a.png")),
    "coco stray outline": ("x.json", coco(segmentation=[[0, 0, 9, 0, 9, 9]])),
    "coco mask": ("x.json", coco(segmentation={"counts": "abc", "size": [100, 200]})),
}


@pytest.mark.parametrize("tool", UPRIGHT_FILES)
def test_other_shapes_give_their_box(tool):
    name, text = UPRIGHT_FILES[tool]
    put("d/a.png"), put(f"d/{name}", text)
    assert contents("d") == SHIP
    assert not open_dataset("d").with_images().oriented


def test_a_labelme_circle():
    put("d/a.png"), put("d/a.json", labelme(("circle", [[50, 50], [53, 54]])))
    assert contents("d") == {"a": [("ship", [45, 45, 55, 55])]}


@given(st.integers(0, 9999))
def test_an_outline_gives_its_least_rectangle_and_keeps_its_own_box(seed):
    random = np.random.default_rng(seed)
    outline = random.normal(size=(12, 2)) @ random.normal(size=(2, 2)) * 20
    (polygon,), (box,), _ = as_polygons([outline.ravel().tolist()])
    np.testing.assert_allclose(box, [*outline.min(axis=0), *outline.max(axis=0)])
    turned = (outline @ [1, 1j])[:, None] * np.exp(1j * np.linspace(0, np.pi / 2, 20_000))
    least = (np.ptp(turned.real, axis=0) * np.ptp(turned.imag, axis=0)).min()
    assert shapely.Polygon(polygon).area == pytest.approx(least, rel=0.02)
    assert shapely.Polygon(polygon).buffer(1e-6).contains(shapely.multipoints(outline))


def test_tilted_outlines_make_a_dataset_oriented():
    hull = [[60, 20], [120, 50], [123, 59], [115, 60], [55, 30]]  # a ship with a pointed bow
    put("d/a.png"), put("d/a.json", labelme(("polygon", hull)))
    dataset = open_dataset("d")
    assert dataset.oriented and contents("d") == {"a": [("ship", [55, 20, 123, 60])]}
    rectangle = sorted(dataset.scenes[0].labels.polygons[0].round(6).tolist())
    assert rectangle == [[55, 30], [60, 20], [121, 63], [126, 53]]


def test_marks_with_no_area_and_unfinished_tasks_are_counted():
    put("m/a.png"), put("m/a.json", labelme(("rectangle", [[20, 10], [60, 30]]), ("point", [[1, 1]])))
    assert contents("m") == SHIP and "no area left out: 1" in open_dataset("m").summary()

    def task(name, *annotations):
        put(f"s/{name}.png")
        return {"data": {"image": f"{name}.png"}, "annotations": annotations, "predictions": [wrong]}

    right, wrong = ({"result": [studio_result(**STUDIO_BOX | {"x": x})]} for x in (10, 50))
    tasks = [task("a", right | {"ground_truth": True}, wrong), task("b"), task("c", wrong | {"was_cancelled": True})]
    put("s/export.json", json.dumps(tasks))
    assert contents("s") == SHIP
    assert "image left out: 1; tasks that nobody annotated left out: 2." in open_dataset("s").summary()


def test_a_cvat_project_has_its_subsets_as_splits():
    box = '<box label="ship" xtl="20" ytl="10" xbr="60" ybr="30"/>'
    other = '<image name="a.png" subset="Validation" width="200" height="100"/>'
    put("d/annotations.xml", cvat(box, other).replace('id="0"', 'subset="Train"'))
    train, val = put("d/images/Train/a.png"), put("d/images/Validation/a.png")
    assert contents("d", "train") == SHIP and contents("d", "val") == {"a": []}
    assert [scene.image for scene in open_dataset("d").scenes] == [train, val]


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("x.xml", cvat("", '<track id="0" label="ship"/>'), "tracks of a video"),
        ("x.xml", cvat('<box label="ship" xtl="1" ytl="2" xbr="3"/>'), "image a.png, shape 1: the <box> lacks ybr"),
        ("a.xml", voc(robndbox(1, 2, 3, 4, "")), "object 1: expected a number"),
        ("a.json", labelme(("rectangle", [[1, 2]])), "shape 1: a rectangle cannot have 1 points"),
        ("a.json", labelme(("rectangle", [[1, 2], [3, 4]]))[:-9], "line 1: not valid JSON"),
        ("a.json", labelme(("cube", [[1, 2], [3, 4]])), "shape_type 'cube'"),
        ("x.json", studio(studio_result("rectangle", **STUDIO_BOX)), "task 1, region 1: .* has 0 labels"),
        ("a.txt", "0 .2 .2 .2 .2 0.87", r"line 1: column 6 \(0.87\).*confidence"),
        ("a.txt", "0 .2 .2 .2 .2 0.87 1", r"line 1: column 7 \(1\).*track"),
        ("a.txt", "0 .1 .1 .3 .1 .3 .3 .1 .3 .87", "line 1: column 10"),
    ],
)
def test_a_refusal_gives_the_true_reason(name, text, reason):
    put("d/a.png"), put(f"d/{name}", text)
    with pytest.raises(UserError, match=f"{name}.*{reason}"):
        open_dataset("d")


def turned_photo(path, orientation):
    """Stored at 200×100, with a white ship at (20, 10, 60, 30). Returns its size and the ship's box as viewers show."""
    image, exif = Image.new("RGB", (200, 100)), Image.Exif()
    image.paste("white", (20, 10, 60, 30))
    exif[0x0112] = orientation
    Path(path).parent.mkdir(exist_ok=True)
    image.save(path, exif=exif, quality=100, lossless=True)
    image.info["exif"] = exif.tobytes()
    shown = ImageOps.exif_transpose(image)
    return shown.size, list(shown.getbbox())


def white_box(image):
    return list(Image.fromarray(open_image(image).overview(999)[..., 0] > 127).getbbox())


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_yolo_labels_and_pixels_are_in_the_frame_that_viewers_show(orientation, suffix):
    (width, height), box = turned_photo(f"d/a.{suffix}", orientation)
    x0, y0, x1, y1 = np.divide(box, [width, height] * 2)
    put("d/a.txt", f"0 {(x0 + x1) / 2} {(y0 + y1) / 2} {x1 - x0} {y1 - y0}")
    (scene,) = open_dataset("d").scenes
    assert scene.labels.boxes.tolist() == [box] == [white_box(scene.image)] and scene.width == width
    assert white_box(Image.open(scene.image)) == box
    assert open_image(scene.image).read(tuple(box), (5, 7)).min() > 200


@pytest.mark.parametrize("orientation", [3, 6])
def test_labels_of_any_format_follow_a_turned_photo(orientation):
    size, box = turned_photo("viewer/a.jpg", orientation)
    put("viewer/x.json", coco("a.jpg", size, bbox=[*box[:2], box[2] - box[0], box[3] - box[1]]))
    turned_photo("rolabelimg/a.jpg", orientation), put("rolabelimg/a.xml", voc(robndbox(40, 20, 40, 20, 0)))
    assert contents("viewer") == contents("rolabelimg") == {"a": [("ship", box)]}
    if size != (200, 100):  # a tool that ignores EXIF gives itself away by the size that it states
        put("viewer/x.json", coco("a.jpg"))
        assert contents("viewer") == {"a": [("ship", box)]}


@pytest.fixture
def register():
    """Put one record in Detectron2's catalog, even under a name of ours, for the length of a test."""
    datasets, metadata = dict(DatasetCatalog.data), dict(MetadataCatalog.data)

    def put_in_catalog(name, file_name, size, **annotation):
        record = {"file_name": file_name, "width": size[0], "height": size[1], "image_id": "a"}
        DatasetCatalog.data[name] = lambda: [record | {"annotations": [annotation | {"category_id": 0}]}]
        MetadataCatalog.data.pop(name, None)
        MetadataCatalog.get(name).thing_classes = ["ship"]

    yield put_in_catalog
    DatasetCatalog.data, MetadataCatalog.data = datasets, metadata


def test_a_users_own_nwpu_val_is_used_and_follows_exif(register):
    size, box = turned_photo("a.jpg", 6)
    register("nwpu_val", "a.jpg", size, bbox=box, bbox_mode=BoxMode.XYXY_ABS)
    (scene,) = read_dataset("nwpu_val", "val").scenes
    assert scene.labels.boxes.tolist() == [white_box(scene.image)]


def test_detectron2s_rotated_boxes_keep_their_corners(register):
    register("turned", put("a.png"), (200, 100), bbox=[100, 50, 80, 10, -DEGREES], bbox_mode=BoxMode.XYWHA_ABS)
    np.testing.assert_allclose(read_dataset("turned", "val").scenes[0].labels.polygons, [TILTED], atol=1e-3)


def test_roboflows_parent_category_is_no_class():
    parent, ship = {"id": 0, "name": "boats", "supercategory": "none"}, {"id": 1, "name": "ship"}
    (
        put("d/train/a.png"),
        put("d/train/_annotations.coco.json", coco(categories=[parent, ship | {"supercategory": "boats"}])),
    )
    assert open_dataset("d").classes == ("ship",)


@pytest.mark.parametrize(
    "file_name", ["..\\..\\tool\\media\\upload\\4\\a.png", "/home/me/images/a.png", "images/a.png"]
)
def test_coco_paths_from_another_machine(file_name):
    image = put("d/images/a.png")
    put("d/result.json", coco(file_name))
    assert open_dataset("d").scenes[0].image == image and contents("d") == SHIP


def test_a_missing_image_is_not_given_anothers_pixels():
    content = json.loads(coco("one/a.png"))
    content["images"].append({"id": 2, "file_name": "two/a.png"})
    put("d/a.png"), put("d/x.json", json.dumps(content))
    assert [scene.image for scene in open_dataset("d").scenes] == [None, None]


def test_coco_files_beside_their_split_folders():
    for split in ("train", "val"):
        put(f"d/{split}/{split}.png"), put(f"d/{split}.json", coco(f"{split}.png"))
    assert [list(contents("d", split)) for split in ("train", "val", None)] == [["train"], ["val"], ["train", "val"]]
    assert ";" not in open_dataset("d").with_images().summary()


@pytest.mark.parametrize("folder", ["rolabelimg_published", "ssdd_published"])
def test_published_files_have_their_ships_and_bicycles_where_the_converted_sets_do(real_data, folder):
    (scene,) = open_dataset(real_data / "cases" / folder).scenes
    converted = open_dataset(real_data / ("SSDD" if "ssdd" in folder else "HIT-UAV"))
    (twin,) = (other for other in converted.scenes if other.name == scene.name)
    assert shapely.hausdorff_distance(*shapely.polygons([scene.labels.polygons, twin.labels.polygons])).max() < 2
