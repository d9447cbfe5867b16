"""Measures oomcheck's accuracy and writes the tables of docs/accuracy.md and of README.md here.

Usage: PYTHON -m tools.accuracy [PART...]

Results are kept in tools/accuracy/results/, so a run can be cut and resumed, and one part can be redone alone.
Exits 1 if a part that ran misses a tolerance or a target.
"""

import argparse
import sys
from pathlib import Path

from tools import markdown
from tools.accuracy import cases, gate, operators, others, peaks, recommendations, store, timm_benchmark, zoo
from tools.reference import lengths

# `operators` patches torch in this process, so it comes last.
PARTS = {
    "cases": cases,
    "gate": gate,
    "recommendations": recommendations,
    "peaks": peaks,
    "timm": timm_benchmark,
    "others": others,
    "zoo": zoo,
    "operators": operators,
}
IN_SUMMARY = {"gate": 2, "cards": 1, "reports": 0, "others": 0, "zoo": 1, "operators": 1, "opinfo": 1}
"""How many paragraphs of these blocks stand in accuracy.md. The rest go to README.md."""


def write_page() -> None:
    blocks = {name: text for part in PARTS if store.load(part) for name, text in PARTS[part].blocks().items()}
    by_case = {name: blocks.pop(name) for name in list(blocks) if name.startswith("each-")}
    for name in blocks.keys() & IN_SUMMARY.keys():
        paragraphs, count = blocks.pop(name).split("\n\n"), IN_SUMMARY[name]
        by_case[f"rest-{name}"] = "\n\n".join(paragraphs[count:])
        blocks |= {name: "\n\n".join(paragraphs[:count])} if count else {}
    markdown.fill(markdown.DOCS / "accuracy.md", blocks)
    markdown.fill(Path(__file__).with_name("README.md"), by_case)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--lengths", type=Path, help=f"the folder of the length files; or set {lengths.VARIABLE}")
    parser.add_argument("--redo", choices=store.REDO, default="stale", help="which results to measure (default: stale)")
    parser.add_argument("--zoo-results", type=Path, metavar="FILE", help="take the zoo's from a run of tools.zoo.check")
    parser.add_argument(
        "--page", action="store_true", help="run nothing; write the page from the results that are kept"
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(PARTS)}")
    lengths.use(options.lengths)
    chosen = [name for name in PARTS if name in (options.parts or PARTS)]
    if options.zoo_results:
        zoo.adopt(options.zoo_results)
    for name in chosen:
        if not options.page and not (name == "zoo" and options.zoo_results):
            PARTS[name].run(options.redo)
            write_page()
    write_page()
    if missed := [name for name in chosen if not PARTS[name].met()]:
        sys.exit(f"Outside a tolerance or a target: {', '.join(missed)}. See docs/accuracy.md.")


if __name__ == "__main__":
    main()
