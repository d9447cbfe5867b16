"""COCO's annotation files, and those of its form such as LVIS's."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from oomcheck.data.readers.json_document import MEND, Document, Record
from oomcheck.data.readers.names import find

_IMAGES = re.compile(r'"images"\s*:\s*\[')
_COMPANIONS = {"annotations", "categories", "licenses", "info"}


def coco_records(document: Document) -> Iterator[Record] | None:
    """A record for each image, or for each annotation if a dim names a field of those. None for any other file.

    An image's record has its fields, bare and under `images`, and their number as `annotations`.
    """
    if document.peek() != "{" or not _IMAGES.search(document.text):
        return None
    columns = [wanted.column for wanted in document.source.wanted]
    fields = {"image_id", *(column.removeprefix("annotations.").partition(".")[0] for column in columns)}
    images: list[Record] = []
    annotations: list[Record] = []
    keys = set()
    for key in document.keys():  # noqa: SIM118
        keys.add(key)
        if key == "images" and document.peek() == "[":
            images += document.members()
        elif key == "annotations" and document.peek() == "[":
            # The outlines are most of the file, and are dropped as they are read.
            annotations += ((line, "", _only(fields, value)) for line, _, value in document.members())
        else:
            document.value()
    named = document.source.data.format == "coco"
    if not (images and isinstance(images[0][2], dict) and "id" in images[0][2] and (named or keys & _COMPANIONS)):
        return None
    document.check_ended()
    by_id = _images_by_id(document, images)
    for line, _, annotation in annotations:
        if str(annotation.get("image_id")) not in by_id:
            raise document.source.error("this annotation's `image_id` is not among the images", MEND, line)
    first = annotations[0][2] if annotations else {}
    if any(_is_of_annotations(column, images[0][2], first) for column in columns):
        return _annotation_records(annotations, by_id)
    counts: Counter[str] = Counter()
    for _, _, annotation in annotations:
        counts[str(annotation["image_id"])] += annotation["objects"]
    return (
        (line, _name(image), {**image, "images": image, "annotations": counts[str(image["id"])]})
        for line, _, image in images
    )


def _only(fields: set[str], annotation: Any) -> dict[str, Any]:
    """An annotation cut down to `fields`, with the number of objects that it stands for as `objects`.

    A panoptic annotation stands for all the segments of its image.
    """
    if not isinstance(annotation, dict):
        return {}
    segments = annotation.get("segments_info")
    kept = {field: annotation[field] for field in fields if field in annotation}
    return {**kept, "objects": len(segments) if isinstance(segments, list) else 1}


def _images_by_id(document: Document, images: list[Record]) -> dict[str, dict[str, Any]]:
    by_id: dict[str, dict[str, Any]] = {}
    for line, _, image in images:
        if not isinstance(image, dict) or "id" not in image:
            raise document.source.error("expected an image with an `id`", MEND, line)
        if by_id.setdefault(str(image["id"]), image) is not image:
            raise document.source.error(f"two images have the id {image['id']}", "Give each its own.", line)
    return by_id


def _is_of_annotations(column: str, image: dict[str, Any], annotation: dict[str, Any]) -> bool:
    in_annotation = column in annotation and column != "objects"
    return column.startswith("annotations.") or (in_annotation and find(list(image), column) is None)


def _annotation_records(annotations: list[Record], by_id: dict[str, dict[str, Any]]) -> Iterator[Record]:
    for line, _, annotation in annotations:
        image = by_id[str(annotation["image_id"])]
        yield line, _name(image), {**annotation, **image, "images": image, "annotations": annotation}


def _name(image: dict[str, Any]) -> str:
    return str(image.get("file_name", image["id"]))
