"""Sizes from the headers of image files."""

import os
from collections.abc import Iterator

from oomcheck.data.readers.folders import files_below
from oomcheck.data.readers.length_file import CHUNK_ROWS, Chunk, LengthFile
from oomcheck.data.readers.names import no_column, plain
from oomcheck.errors import InputError

IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm",
    ".jp2", ".tga", ".avif", ".heic", ".heif", ".jxl", ".exr", ".dcm",
)  # fmt: skip
"""With some that cannot be read, so that such a file is an error and is not passed over."""
COLUMNS = ("height", "width", "pixels")
_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)


def is_image(name: str) -> bool:
    return name.strip().lower().endswith(IMAGE_SUFFIXES)


def size_column(column: str) -> str | None:
    """Which of `COLUMNS` a column means, if any.

    `images.height` is taken too, so that a config for COCO's file fits its folder.
    """
    name = plain(column).removeprefix("images").removeprefix("image")
    return name if name in COLUMNS else None


def read_images(source: LengthFile) -> Iterator[Chunk]:
    """Reads the header of one image, or of every one below a folder in the order of their paths."""
    columns = [size_column(wanted.column) or "" for wanted in source.wanted]
    if "" in columns:
        raise no_column(source, COLUMNS, columns.index(""))
    folder = source.path if os.path.isdir(source.path) else os.path.dirname(source.path)
    paths = files_below(folder, is_image) if folder == source.path else [source.path]
    for start in range(0, len(paths), CHUNK_ROWS):
        block = paths[start : start + CHUNK_ROWS]
        sizes = [_read_header(source, path) for path in block]
        cells = [[size[column] for size in sizes] for column in columns]
        yield Chunk((), [os.path.relpath(path, folder) for path in block], cells)


def _read_header(source: LengthFile, path: str) -> dict[str, int]:
    try:
        from PIL import Image
    except ImportError:
        raise source.error("the sizes of images need Pillow", "Install pillow.") from None
    # The limit guards against decoding a huge image. None is decoded here, and a huge one is what is looked for.
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with Image.open(path) as image:
            width, height = image.size
            # Pillow would decode a PNG file to look for a tag after the pixels.
            if "exif" in image.info and image.getexif().get(_ORIENTATION) in _QUARTER_TURNS:
                source.note("Some images have an EXIF tag that turns them. Their sizes were taken as they are stored.")
    except (OSError, ValueError, SyntaxError) as error:
        remedy = "Replace the file, or list the sizes in a CSV file. A bad image is never skipped."
        raise InputError(f"cannot read the image's header: {error}", remedy, file=path) from None
    finally:
        Image.MAX_IMAGE_PIXELS = limit
    return {"height": height, "width": width, "pixels": height * width}
