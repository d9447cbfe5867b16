"""Puts the storages of a checkpoint where `torch.load` would, and reads none that goes to a card.

PyTorch's own code parses the file. Each real storage that belongs elsewhere is given a stand-in, and the tensors on it
are rebuilt as views of that. A storage that a script saved has no bytes in the file: its tag gives its size.
"""

import errno
import os
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from oomcheck.guesses import stated
from oomcheck.integrations.no_weights import NoWeights, no_weights
from oomcheck.meta.call_sites import current_line
from oomcheck.meta.state import slot, untraced
from oomcheck.meta.storage import is_meta, storage_of
from oomcheck.meta.values.reading import on_cpu
from oomcheck.meta.values.recipes import known_tensor
from oomcheck.patching import wrap
from oomcheck.tracing.annotator import annotator

_HOLLOW = " without its bytes: "
_CPU = torch.device("cpu")
_LARGEST_SHARED = 64 << 20
"""The largest file of the script's own that is handed to another rank's pass. Its weights take none of that size."""


def hollow_tag(device: torch.device, size: int) -> str:
    """The tag of a storage that is saved without its bytes. It stands where PyTorch would name the device."""
    return f"{device}{_HOLLOW}{size}"


def _without_values(size: int, device: torch.device) -> Tensor:
    """So many bytes on a device, whose values cannot be known."""
    if not slot.tracing:  # pages of zeros take no memory until they are written to
        return torch.from_numpy(np.zeros(size, np.uint8))
    if device.type == "cpu":
        return on_cpu([size], torch.uint8)
    with annotator().section("loading a checkpoint"):
        made = torch.empty(size, dtype=torch.uint8, device=device)
    storage_of(made).value = None
    return made


class _Probe(UntypedStorage):
    """Is shown to a `map_location` that is a function, to see where that sends it."""

    sent_to = _CPU

    def cuda(self, device: Any = None, non_blocking: bool = False) -> Any:
        return self.to(device=torch.device("cuda", device) if isinstance(device, int) else device or "cuda")

    def to(self, *, device: Any, non_blocking: bool = False) -> Any:
        self.sent_to = torch.device(device)
        return self


class _Placer:
    """The `map_location` that PyTorch is given in place of the job's."""

    def __init__(self, wanted: Any) -> None:
        self._wanted = wanted
        self._with_values: list[tuple[UntypedStorage, Tensor]] = []
        self.card_bytes, self.met_hollow = 0, False

    def _destination(self, tag: str) -> torch.device:
        """The device that the job sends a storage to, as `_get_restore_location` in torch/serialization.py does."""
        if isinstance(self._wanted, Mapping):
            return torch.device(self._wanted.get(tag, tag))
        if not callable(self._wanted):
            return torch.device(self._wanted or tag)
        with untraced():
            probe = _Probe()
        answer = self._wanted(probe, tag)
        return torch.device(tag) if answer is None else getattr(answer, "sent_to", answer.device)

    def __call__(self, storage: Any, tag: str) -> UntypedStorage:
        tag, hollow, size = tag.partition(_HOLLOW)
        device = self._destination(tag) if slot.tracing else _CPU
        self.met_hollow |= bool(hollow)
        if hollow or device.type in ("cuda", "meta"):
            storage.stand_in = _without_values(int(size) if hollow else storage.nbytes(), device)
            if device.type == "cuda":
                self.card_bytes += storage.stand_in.numel()
            if not hollow:
                self._with_values.append((storage, storage.stand_in))
        return storage

    def give_values(self) -> None:
        """Gives small stand-ins their real values. It must follow loading: the old format fills its storages last."""
        for storage, stand_in in self._with_values:
            with untraced():
                known = known_tensor(torch.empty(0, dtype=torch.uint8).set_(storage))
            storage_of(stand_in).value = known and known.recipe
        self._with_values.clear()


def _view_of_stand_in(storage: Any, offset: int, size: Any, stride: Any, dtype: torch.dtype) -> Tensor | None:
    stand_in = getattr(getattr(storage, "_untyped_storage", storage), "stand_in", None)
    if stand_in is None:
        return None
    with torch._C._DisableTorchDispatch():
        view = torch.empty(0, dtype=dtype, device="meta" if is_meta(stand_in) else "cpu")
        return view.set_(stand_in.untyped_storage(), offset, size, stride)


def _rebuild(original: Any, storage: Any, offset: int, size: Any, stride: Any) -> Tensor:
    view = _view_of_stand_in(storage, offset, size, stride, storage.dtype)
    return original(storage, offset, size, stride) if view is None else view


def _rebuild_with_dtype(
    original: Any, storage: Any, offset: int, size: Any, stride: Any, trained: bool, hooks: Any, dtype: Any, *rest: Any
) -> Tensor:
    view = _view_of_stand_in(storage, offset, size, stride, dtype)
    if view is None:
        return original(storage, offset, size, stride, trained, hooks, dtype, *rest)
    return view.requires_grad_(trained)


def _records(path: str) -> list[str]:
    """The names in a file of the zip format, and none for one of the old format."""
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        return [name.partition("/")[2] for name in archive.namelist()]


@dataclass
class MissingFiles:
    are_raised: bool = False
    """Whether a missing checkpoint raises FileNotFoundError.

    That is for a script that reads more than weights from its checkpoint, and may well start afresh without one.
    """


def missing(path: str, map_location: Any) -> NoWeights:
    """A stand-in for a checkpoint that is not there, unless the pass has such files raise FileNotFoundError."""
    if slot.tracing and slot.tracing.part(MissingFiles).are_raised:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    stand_in = no_weights(map_location=map_location)
    where = "onto the card" if stand_in.is_on_card else "on the CPU"
    annotator().guess(stated(f"The checkpoint {path} is not here. It is taken to hold only weights, loaded {where}."))
    return stand_in


def keep_for_siblings(path: Any) -> None:
    """Keeps a file that the script wrote, since the guard drops it before the pass of another rank."""
    if slot.tracing and isinstance(path, str) and os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_SHARED:
        with open(path, "rb") as file:
            slot.tracing.ranks.siblings.files[os.path.abspath(path)] = file.read()


def exists(path: str) -> bool:
    """Whether the file is there. One that rank 0 wrote in its own pass is put back."""
    if os.path.exists(path):
        return True
    if not slot.tracing or (written := slot.tracing.ranks.siblings.files.get(os.path.abspath(path))) is None:
        return False
    os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    with open(path, "wb") as file:
        file.write(written)
    return True


def _load(original: Any, f: Any, map_location: Any = None, *args: Any, **options: Any) -> Any:
    """Wraps `torch.load`, so that storages for a card get stand-ins.

    A large file is mapped, not skipped, since the job may need the settings that it holds.
    """
    tracing = slot.tracing
    path = os.fspath(f) if isinstance(f, str | os.PathLike) else ""
    if path and not exists(path):
        return missing(path, map_location)
    if path and (records := _records(path)):
        if "constants.pkl" in records:  # TorchScript's loader takes no function
            return original(f, "cpu", *args, **options)
        # A file of the script's own is small, and may be written again while it is mapped.
        if os.path.getsize(path) > _LARGEST_SHARED:
            options["mmap"] = True
    if not tracing and torch.cuda.is_available():  # a real card, under `oomcheck verify`
        return original(f, map_location, *args, **options)
    placer = _Placer(map_location)
    loaded = original(f, placer, *args, **options)
    placer.give_values()
    if tracing and placer.card_bytes:
        tracing.ranks.siblings.loads_late |= tracing.started
        if map_location is None:
            tracing.ranks.siblings.unmapped_loads[current_line()] = placer.card_bytes
    if placer.met_hollow:
        keep_for_siblings(path or getattr(f, "name", None))
    return loaded


def install() -> None:
    # A score that cannot be known is saved as a call of its plain type, which `weights_only` would refuse.
    torch.serialization.add_safe_globals([float, int])
    wrap(torch, "load", _load)
    wrap(torch._utils, "_rebuild_tensor", _rebuild)
    wrap(torch._utils, "_rebuild_tensor_v3", _rebuild_with_dtype)
