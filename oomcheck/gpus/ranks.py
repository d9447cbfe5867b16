"""What a job's other ranks cost its first card: NCCL's buffers, and whatever they put there themselves."""

from typing import NamedTuple

from oomcheck.config.settings import DistributedSettings
from oomcheck.gpus.cards import MIB
from oomcheck.guesses import Guess, estimate


class OtherRanks(NamedTuple):
    communicators: int = 0
    """NCCL has one for each process group that is used."""
    guests: int = 0
    """How many other processes of the job have a context on this card."""
    guest_bytes: int = 0
    """What their allocators hold there."""


ALONE = OtherRanks()


def other_ranks_of(distributed: DistributedSettings | None) -> OtherRanks:
    """The cost of a `model` config's other ranks. Its mesh has a process group for each of its dimensions."""
    if distributed is None or distributed.world_size == 1:
        return ALONE
    if distributed.strategy == "zero3":  # DeepSpeed clones the world group, and stage 3 broadcasts on both
        return OtherRanks(2)
    sizes = [distributed.tensor_parallel, distributed.replicas]
    sizes.append(distributed.world_size // (distributed.tensor_parallel * distributed.replicas))
    return OtherRanks(sum(size > 1 for size in sizes))


def nccl_range(capability: tuple[int, int]) -> tuple[int, int]:
    """The low and the high end of what one communicator holds.

    Its buffers follow its channels, and those the links between the cards (NVIDIA/nccl#986). The ends are those of the
    jobs on several cards in tools/accuracy/published/oom-messages.csv, less their contexts.
    """
    if capability[0] in (9, 10):  # H100 to B300
        return 700 * MIB, 3584 * MIB
    if capability in ((6, 0), (7, 0), (8, 0)):  # P100, V100 and A100, the earlier cards that are built around NVLink
        return 600 * MIB, 1536 * MIB
    return 128 * MIB, 512 * MIB


def nccl(capability: tuple[int, int], communicators: int) -> tuple[int, Guess]:
    """What NCCL holds at the low end, and the guess that reaches from there to the high end."""
    low, high = (communicators * end for end in nccl_range(capability))
    groups = f" for {communicators} process groups" if communicators > 1 else ""
    seen = " (7 GiB has been seen)" if capability[0] in (9, 10) and communicators == 1 else ""
    what = f"NCCL is taken to hold {low // MIB:,} to {high // MIB:,} MiB of each card{groups}{seen}."
    remedy = "Set `gpu.overhead` to what the job holds outside PyTorch's allocator."
    return low, estimate(what, high - low, remedy, key="gpu.overhead")
