"""Splits the steps of a process that uses several cards, so that each card gets an allocator of its own."""

from dataclasses import replace

from oomcheck.analysis.replay.sequence import StepSequence


def by_card(sequence: StepSequence) -> list[StepSequence]:
    cards = sorted({card for traced in {step.prepared.traced for step in sequence.steps} for card in traced.cards})
    if len(cards) < 2:
        return [sequence]
    return [
        replace(
            sequence,
            card=card,
            steps=[
                step._replace(prepared=step.prepared.traced.on_card(step.prepared, card)) for step in sequence.steps
            ],
        )
        for card in cards
    ]
