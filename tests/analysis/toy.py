"""Checks of the toy job of `toy_tracer`, in this process."""

from collections import Counter

from analysis.toy_tracer import trace_job

from oomcheck.config import load_config
from oomcheck.workloads.answer import answer
from oomcheck.workloads.study import Study

KIB, MIB, GIB = 2**10, 2**20, 2**30


class Source:
    """Counts the traces that it is asked for, by batch size."""

    def __init__(self):
        self.asked = Counter()

    def prepare(self, settings, gpu):
        pass

    def anticipate(self, settings, gpu, shape, holds):
        pass

    def begin_check(self):
        pass

    def anticipated(self, settings, gpu):
        return None

    def trace(self, settings, gpu, shape, holds, known):
        self.asked[shape["batch"]] += 1
        return trace_job(settings, gpu, shape)


def config(overrides=None, **args):
    """A batch of 8 by 64 positions on a card of 1 GiB."""
    base = {
        "model": {"factory": "toy:Model", "args": args},
        "batch_size": 8,
        "dims": {"frames": 64},
        "inputs": {"x": {"shape": ["batch", "frames"]}},
        "gpu": {"name": "a100-80gb", "memory": "1GiB", "overhead": "0MiB"},
    }
    return load_config(base, overrides)


def lengths(folder, values, name="lengths.csv", **data):
    """The overrides that make `frames` a column with these values."""
    path = folder / name
    path.write_text("id,frames\n" + "".join(f"clip{index},{value}\n" for index, value in enumerate(values)))
    return {"dims.frames": {"column": "frames"}, "data": {"file": str(path), **data}}


def check(loaded, *, source=None, progress=None, search=False, remedies=False, details=False):
    return answer(Study(source or Source(), progress), loaded, search=search, remedies=remedies, details=details)
