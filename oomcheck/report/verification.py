"""The prediction beside a real run."""

from oomcheck.report.screen import Screen
from oomcheck.units import counted
from oomcheck.units import format_bytes as size
from oomcheck.verify.compare import Verification


def render(name: str, found: Verification, screen: Screen) -> str:
    word, style = ("AGREES", "fits") if found.agrees else ("DISAGREES", "oom")
    screen.add(screen.paint(word, style, "bold"), "  ", screen.paint(name, "bold"))
    shape = " × ".join([f"batch {found.batch_size:,}", *(f"{dim} {value:,}" for dim, value in found.dims.items())])
    screen.wrap(f"{found.gpu.name} ({size(found.capacity_bytes)}) · {counted(found.steps, 'step')} at {shape}", "dim")
    screen.gap()
    comparable = not found.overflowed and found.verdict != "oom"
    rows = [["Outcome", screen.paint(found.verdict, found.verdict), "oom" if found.overflowed else "survived", ""]]
    for label, predicted, measured in (
        ("Allocated", found.predicted.allocated_bytes, found.measured.allocated_bytes),
        ("Reserved", found.predicted.reserved_bytes, found.measured.reserved_bytes),
    ):
        error = f"{predicted / measured - 1:+.2%}" if comparable and measured else ""
        rows.append([label, size(predicted), size(measured), error])
    screen.table(["", "Predicted", "Measured", "Error" if comparable else ""], rows, "lrrr")
    screen.gap()
    if found.verdict == "oom":
        screen.wrap("The predicted peaks are those on a card without limit.", "dim", lead="• ")
    if found.overflow:
        message = " ".join(found.overflow.split())
        screen.wrap(f"The measured peaks end at the failure. PyTorch said: {message}", "dim", lead="• ")
    for sentence in found.assumptions:
        screen.wrap(sentence, "dim", lead="• ")
    return screen.text()
