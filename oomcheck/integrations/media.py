"""Hears of each sound, picture and array that a dataset opens, with its size by the library's own header call.

Outside `peeking` nothing changes. Inside it the decoding can be left out, which makes a corpus quick to measure.
"""

import contextlib
import enum
import io
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from traceback import walk_tb
from types import FrameType
from typing import Any

import numpy as np
import torch

from oomcheck.meta.call_sites import is_foreign
from oomcheck.patching import wrap_on_import

Header = tuple[float, float, float, float, float]
"""Numbers that a sample's sizes may follow. The first says how much there is in all."""

_SHORT_SECONDS, _SMALL_SIDE = 0.15, 64
"""A stand-in has to be longer than the window of a spectrogram, and larger than a kernel."""


class Decoding(enum.Enum):
    """How much of a sample's files is really decoded."""

    WHOLE = enum.auto()
    STAND_IN = enum.auto()
    """The dataset gets a short sound or a small picture, and goes on to the sample's other fields."""
    UNTIL_RESIZED = enum.auto()
    """The dataset gets a blank picture of the true size, and is left where it first resizes one."""
    NONE = enum.auto()
    """The dataset is left at its first file."""


class Left(BaseException):
    """Leaves the dataset. It is no `Exception`, since many datasets answer those with another sample."""


@dataclass
class Peek:
    decoding: Decoding
    headers: list[Header] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    variables: list[dict[str, Any]] = field(default_factory=list)
    """The local variables of each of the dataset's functions that was running when it was left."""

    def wants_stand_in(self, file: Any, header: Header) -> bool:
        """Notes a file, and says whether a stand-in will do. Raises `Left` if its header is all that is wanted."""
        self.headers.append(header)
        name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
        if isinstance(name, str | os.PathLike):
            self.files.append(os.fspath(name))
        if self.decoding is Decoding.NONE and len(self.headers) == 1:
            raise Left
        return self.decoding is not Decoding.WHOLE


_peeks: list[Peek] = []


@contextlib.contextmanager
def peeking(decoding: Decoding, *, keeps_variables: bool = False) -> Iterator[Peek]:
    """Collects the headers of the files that are opened inside, and catches `Left`."""
    _peeks.append(Peek(decoding))
    try:
        yield _peeks[-1]
    except Left as left:
        frames = walk_tb(left.__traceback__) if keeps_variables else ()
        _peeks[-1].variables = [dict(frame.f_locals) for frame, _ in frames if _is_foreign(frame)]
    finally:
        _peeks.pop()


def _is_foreign(frame: FrameType) -> bool:
    return is_foreign(frame.f_code.co_filename)


def _frames_to_read(file: Any, frames: int, rate: int, channels: int) -> int:
    """Notes a sound's header, and returns how many of its frames to decode."""
    wants_stand_in = _peeks[-1].wants_stand_in(file, (frames * channels, frames, frames / rate, channels, 0))
    return min(frames, int(_SHORT_SECONDS * rate)) if wants_stand_in else frames


def _wants_small_picture(file: Any, width: int, height: int) -> bool:
    """Notes a picture's header, and says whether a stand-in will do for it.

    The header holds the aspect ratios too, since the size of a picture that is resized by one side follows them.
    """
    return _peeks[-1].wants_stand_in(file, (width * height, width, height, width / height, height / width))


def _open_sound(original: Any, sound: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
    """Opens a `SoundFile`. For a header alone, Python opens it in libsndfile's place, so `guard/bulk.py` covers it."""
    is_peeked = _peeks and _peeks[-1].decoding is Decoding.NONE and mode == "r" and isinstance(file, str | os.PathLike)
    original(sound, os.open(file, os.O_RDONLY) if is_peeked else file, mode, *args, **kwargs)
    if is_peeked:
        sound._name = file


def _soundfile(original: Any, sound: Any, frames: int = -1, *args: Any, **kwargs: Any) -> Any:
    """Wraps `SoundFile.read`. librosa, and torchaudio up to 2.8, read through this too."""
    if _peeks and sound.seekable() and kwargs.get("out") is None:
        wanted = sound.frames - sound.tell() if frames < 0 else frames
        frames = _frames_to_read(sound.name, wanted, sound.samplerate, sound.channels)
    return original(sound, frames, *args, **kwargs)


def _wave(original: Any, sound: Any, nframes: int) -> Any:
    if _peeks:
        wanted = sound.getnframes() if nframes < 0 else min(nframes, sound.getnframes())
        nframes = _frames_to_read(sound.getfp().file, wanted, sound.getframerate(), sound.getnchannels())
    return original(sound, nframes)


def _scipy(original: Any, filename: Any, mmap: bool = False) -> Any:
    if not _peeks:
        return original(filename, mmap)
    rate, sound = original(filename, mmap=True)
    return rate, np.array(sound[: _frames_to_read(filename, len(sound), rate, math.prod(sound.shape[1:]))])


def _torchcodec(original: Any, decoder: Any, start_seconds: float = 0.0, stop_seconds: float | None = None) -> Any:
    """Wraps the decoding of a range of samples.

    torchaudio from 2.9, and the audio columns of `datasets`, read through this too.
    """
    about = decoder.metadata
    if _peeks and (end := stop_seconds or about.duration_seconds_from_header):
        wanted = int((end - start_seconds) * about.sample_rate)
        if (frames := _frames_to_read(None, wanted, about.sample_rate, about.num_channels)) < wanted:
            stop_seconds = start_seconds + frames / about.sample_rate
    return original(decoder, start_seconds, stop_seconds)


def _pillow(original: Any, fp: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `Image.open`. Opening reads only the header. The image columns of `datasets` go through this too."""
    picture = original(fp, *args, **kwargs)
    if not (_peeks and _wants_small_picture(fp, *picture.size)):
        return picture
    from PIL import Image

    with picture:
        is_true_size = _peeks[-1].decoding is Decoding.UNTIL_RESIZED
        return Image.new(picture.mode, picture.size if is_true_size else (_SMALL_SIDE, _SMALL_SIDE))


def _resize(original: Any, *args: Any, **kwargs: Any) -> Any:
    if _peeks and _peeks[-1].decoding is Decoding.UNTIL_RESIZED:
        raise Left
    return original(*args, **kwargs)


def _by_pillow(file: Any) -> bool:
    """Notes a picture's header through Pillow, and says whether a small picture is wanted.

    It serves OpenCV and torchvision, which have no header call.
    """
    if not _peeks or not find_spec("PIL"):
        return False
    from PIL import Image

    with peeking(Decoding.WHOLE), Image.open(file) as picture:
        size = picture.size
    return _wants_small_picture(file, *size)


def _small_png() -> bytes:
    from PIL import Image

    Image.new("RGB", (_SMALL_SIDE, _SMALL_SIDE)).save(file := io.BytesIO(), "png")
    return file.getvalue()


def _opencv(original: Any, filename: Any, flags: int = 1) -> Any:
    import cv2

    if not _by_pillow(filename):
        return original(filename, flags)
    with peeking(Decoding.WHOLE):
        return cv2.imdecode(np.frombuffer(_small_png(), np.uint8), flags)


def _opencv_from_bytes(original: Any, buf: Any, flags: int) -> Any:
    """Wraps `cv2.imdecode`. OpenMMLab and BasicSR read a file's bytes first, and decode those."""
    wants_small = _peeks and _by_pillow(io.BytesIO(buf))
    return original(np.frombuffer(_small_png(), np.uint8) if wants_small else buf, flags)


def _torchvision(original: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    if _peeks and _by_pillow(io.BytesIO(input.numpy().tobytes()) if isinstance(input, torch.Tensor) else input):
        input = torch.frombuffer(bytearray(_small_png()), dtype=torch.uint8)
    return original(input, *args, **kwargs)


def _read_file(original: Any, path: Any) -> Any:
    """Notes a file's name, since torchvision reads the bytes first and decodes those without it."""
    if _peeks:
        _peeks[-1].files.append(os.fspath(path))
    return original(path)


def _numpy(original: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `numpy.load`. A mapped array is its own stand-in, since nothing is read of it until it is used."""
    if not (_peeks and isinstance(file, str | os.PathLike) and os.fspath(file).endswith(".npy")):
        return original(file, *args, **kwargs)
    mapped = original(file, mmap_mode="c")
    first, second, third, fourth, *_ = [*list(mapped.shape), 0, 0, 0, 0]
    if _peeks[-1].wants_stand_in(file, (mapped.size, first, second, third, fourth)):
        return np.asarray(mapped)
    return original(file, *args, **kwargs)


def install() -> None:
    for module, name, wrapper in (
        ("soundfile", "SoundFile.__init__", _open_sound),
        ("soundfile", "SoundFile.read", _soundfile),
        ("wave", "Wave_read.readframes", _wave),
        ("scipy.io.wavfile", "read", _scipy),
        ("torchcodec.decoders._audio_decoder", "AudioDecoder.get_samples_played_in_range", _torchcodec),
        ("PIL.Image", "open", _pillow),
        ("PIL.Image", "Image.resize", _resize),
        ("cv2", "imread", _opencv),
        ("cv2", "imdecode", _opencv_from_bytes),
        ("torchvision.io.image", "decode_image", _torchvision),
        ("torchvision.io.image", "read_file", _read_file),
        ("numpy", "load", _numpy),
    ):
        wrap_on_import(module, name, wrapper)
