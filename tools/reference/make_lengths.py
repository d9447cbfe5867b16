"""Writes the made-up length files in `synthetic/`. Usage: PYTHON -m tools.reference.make_lengths"""

import random
from pathlib import Path

FOLDER = Path(__file__).with_name("synthetic")


def utterances(count: int = 600) -> list[str]:
    """Seconds with a long tail, and transcripts whose length follows them loosely."""
    draw = random.Random(1)
    seconds = [min(draw.lognormvariate(1.9, 0.55), 35) for _ in range(count)]
    return ["duration,tokens", *(f"{time:.2f},{int(time * draw.uniform(2, 4)) + 2}" for time in seconds)]


def sentences(count: int = 800) -> list[str]:
    """The tokens in pairs of source and target text."""
    draw = random.Random(2)
    sources = [min(int(draw.lognormvariate(4.8, 0.6)) + 4, 1000) for _ in range(count)]
    return ["source,target", *(f"{source},{int(source * draw.uniform(0.3, 0.9)) + 2}" for source in sources)]


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for make in (utterances, sentences):
        (FOLDER / f"{make.__name__}.csv").write_text("\n".join(make()) + "\n")
