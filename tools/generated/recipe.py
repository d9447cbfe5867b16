"""The choices that make one generated script, drawn from a seed."""

import random
from dataclasses import dataclass

LOOPS = ("enumerate", "range", "while", "epochs", "epochs_until", "next", "generator")
SCOPES = ("module", "function", "class")
COUNTERS = ("local", "global", "attribute", "dict", "scheduler", "index")
SCHEDULES = ("none", "warm_up", "table", "evaluation", "extra_loss", "unfreezing", "peak")
LOADERS = ("fixed", "varying", "shuffled", "stream", "none")
TECHNIQUES = ("accumulation", "autocast", "scaler", "clipping", "checkpointing", "two_models", "hooks")
PILES = ("none", "outputs", "losses", "deque", "cat", "emptied")


@dataclass(frozen=True)
class Recipe:
    loop: str
    scope: str
    counter: str
    schedule: str
    loader: str
    techniques: tuple[str, ...]
    pile: str
    optimizer: str
    epochs: int
    batches: int
    """In an epoch. A loop that makes one pass gets a loader of all the steps."""
    turn: int
    """The step at which the schedule does something new."""
    period: int
    """Of what the schedule does again and again. It is also the deque's cap."""
    hides_enumerate: bool
    """Whether a generator stands between the loop and its `enumerate`, as a progress bar does."""

    @property
    def steps(self) -> int:
        return self.epochs * self.batches

    def __str__(self) -> str:
        parts = self.loop, self.scope, self.counter, self.schedule, self.loader, "+".join(self.techniques), self.pile
        return "/".join(part or "none" for part in parts)


def draw(seed: int) -> Recipe:
    """A run of 100 to 400 steps. Most are short, since one check traces every step."""
    chance = random.Random(seed)
    epochs = chance.randint(2, 6)
    batches = -(-chance.randint(100, chance.choice([130, 130, 200, 394])) // epochs)
    steps = epochs * batches
    return Recipe(
        loop=chance.choice(LOOPS),
        scope=chance.choice(SCOPES),
        counter=chance.choice(COUNTERS),
        schedule=chance.choice(SCHEDULES),
        loader=chance.choice(LOADERS),
        techniques=tuple(each for each in TECHNIQUES if chance.random() < 0.2),
        pile=chance.choice(("none", *PILES)),
        optimizer=chance.choice(["SGD", "AdamW"]),
        epochs=epochs,
        batches=batches,
        turn=chance.randint(30, steps - 20),
        period=chance.randint(7, steps // 2),
        hides_enumerate=chance.random() < 0.5,
    )
