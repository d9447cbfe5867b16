"""COCO's annotations, folders of images, and the JSON of pandas."""

import json

import pytest

from oomcheck.errors import InputError

IMAGES = [
    {"id": 7, "file_name": "a.jpg", "height": 480, "width": 640},
    {"id": 9, "file_name": "b.jpg", "height": 1200, "width": 900},
]
NOTES = [{"id": n, "image_id": image, "caption": "a " * n} for n, image in ((1, 9), (2, 7), (5, 9))]
COCO = {"info": {}, "licenses": [{"id": 1}], "images": IMAGES, "annotations": NOTES, "categories": [{"id": 1}]}
SPLIT = {"columns": ["id", "length"], "index": [0, 1], "data": [["a", 40], ["b", 7]]}
WRITTEN = {
    "one line": json.dumps,
    "sorted": lambda value: json.dumps(value, sort_keys=True, indent=1),
    "reversed": lambda value: json.dumps(dict(reversed(value.items()))),
    "windows": lambda value: json.dumps(value, indent=2).replace("\n", "\r\n").encode("utf-16"),
}


def lengths(samples):
    return samples.lengths["n"].tolist()


@pytest.mark.parametrize("style", WRITTEN)
def test_coco_has_a_row_for_each_image(style, read, write):
    path = write("instances.json", WRITTEN[style](COCO))
    assert lengths(read(path, "images.height")) == lengths(read(path, "height")) == [480, 1200]
    objects = read(path, "annotations")
    assert (lengths(objects), objects.id_of(1)) == ([1, 2], "b.jpg")


@pytest.mark.parametrize("column", ["caption", "annotations.caption"])
def test_cocos_captions_have_a_row_each(column, read, write):
    assert lengths(read(write("captions.json", json.dumps(COCO)), column, measure="words")) == [1, 2, 5]


def test_a_panoptic_annotation_counts_its_segments(read, write):
    panoptic = {**COCO, "annotations": [{"image_id": 9, "segments_info": [{}] * 6}]}
    assert lengths(read(write("a.json", json.dumps(panoptic)), "annotations")) == [1, 6]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"annotations": [{"image_id": 8}]}, "not among the images"),
        ({"images": IMAGES * 2}, "two images"),
        ({"images": [IMAGES[0], {"id": 9}]}, "is missing"),
    ],
)
def test_a_bad_coco_file(change, message, read, write):
    with pytest.raises(InputError, match=message):
        read(write("a.json", json.dumps({**COCO, **change})), "images.height")


@pytest.mark.parametrize("style", WRITTEN)
def test_pandas_split(style, read, write):
    samples = read(write("a.json", WRITTEN[style](SPLIT)), "length")
    assert (lengths(samples), samples.id_of(1)) == ([40, 7], "b")


def test_pandas_split_without_an_index_and_pandas_values(read, write):
    assert lengths(read(write("a.json", '{"columns":["length"],"data":[[40],[7]]}'), "length")) == [40, 7]
    assert lengths(read(write("b.json", "[[1,40],[2,7]]"), "1")) == [40, 7]


@pytest.mark.parametrize(("data", "message"), [([["a", 40], ["b"]], "2 cells"), ([["a", 40]], "its index has 2 rows")])
def test_pandas_split_with_something_lost(data, message, read, write):
    with pytest.raises(InputError, match=message):
        read(write("a.json", json.dumps({**SPLIT, "data": data})), "length")


@pytest.fixture
def folder(tmp_path, write):
    image = pytest.importorskip("PIL.Image")
    for name, size in (("cat/a.JPG", (64, 48)), ("cat/b.png", (10, 90)), ("dog/c.webp", (33, 20))):
        image.new("RGB", size).save(write(name, b""))
    write("cat/._a.JPG", b"junk")
    write("cat/Thumbs.db", b"junk")
    return tmp_path


def test_a_folder_of_images(read, folder):
    heights = read(folder, "height")
    assert (lengths(heights), heights.id_of(1)) == ([48, 90, 20], "cat/b.png")
    assert lengths(read(folder, "images.width")) == [64, 10, 33]
    assert lengths(read(folder / "cat" / "*.png", "pixels")) == [900]


def test_only_the_header_of_an_image_is_read_however_large_it_is(read, folder, write):
    write("huge.ppm", b"P6 30000 20000 255\n")
    assert lengths(read(folder, "height"))[-1] == 20000


def test_a_bad_image_is_not_skipped(read, folder, write):
    bad = write("dog/d.jpg", b"not an image")
    with pytest.raises(InputError, match="header") as refusal:
        read(folder, "height")
    assert refusal.value.file == str(bad)
