"""`data_ptr` for tensors that have no memory. Comparing addresses is harmless; native code needs a declaration."""

import sys

from torch import Tensor

from oomcheck.meta.call_sites import current_line, is_foreign
from oomcheck.meta.state import current, slot
from oomcheck.meta.storage import storage_of
from oomcheck.meta.symbolic.sizes import hint


class NativeCalls(list[str]):
    """The lines that took a tensor's address for more than comparing it."""


class _Address(int):
    """A made-up address that notices how it is used.

    Python code only compares or hashes an address, as when it looks for tied weights. So one that is dropped without
    that went to a native function, whose memory cannot be traced.
    """

    line = ""

    def _compared(self) -> int:
        self.line = ""
        return int(self)

    def __eq__(self, other: object) -> bool:
        return self._compared() == (other._compared() if isinstance(other, _Address) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._compared())

    def __mod__(self, alignment: int) -> int:
        return self._compared() % alignment

    def __and__(self, mask: int) -> int:
        return self._compared() & mask

    def __del__(self) -> None:
        if self.line and slot.tracing is not None:
            slot.tracing.part(NativeCalls).append(self.line)


def data_ptr(self: Tensor) -> int:
    address = _Address((1 << 62) + (id(storage_of(self)) << 12) + hint(self.storage_offset()) * self.dtype.itemsize)
    if current().started and is_foreign(sys._getframe(2).f_code.co_filename):
        address.line = current_line()
    return address
