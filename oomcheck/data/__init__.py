"""From length files to the shapes of a run's batches. Nothing here imports torch.

    samples = load_samples(settings.dims, settings.data)            # once
    batches = make_batches(samples, settings.data, batch_size, world_size)
    worst = worst_possible(samples, settings.data, batch_size, world_size)

Shapes are `Columns`: an int64 array for each symbol of a trace (`batch`, `NAME`, `NAME.total`, `NAME.padded`).
To try another budget, pass `data.model_copy(update={"budget": ...})`; to try a shorter limit, `samples.up_to`.
"""

from oomcheck.data.batches import Batches, make_batches
from oomcheck.data.chance import Chance, chance_of_failure
from oomcheck.data.dynamic import bucket_edges, bucket_of, is_dynamic
from oomcheck.data.load import load_samples
from oomcheck.data.samples import Columns, Samples
from oomcheck.data.worst import Candidates, is_random, worst_possible

__all__ = [
    "Batches",
    "Candidates",
    "Chance",
    "Columns",
    "Samples",
    "bucket_edges",
    "bucket_of",
    "chance_of_failure",
    "is_dynamic",
    "is_random",
    "load_samples",
    "make_batches",
    "worst_possible",
]
