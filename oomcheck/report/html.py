"""One page that opens offline: it has no script and loads nothing."""

from collections.abc import Sequence

from oomcheck import __version__
from oomcheck.report import charts, explain, facts
from oomcheck.report.markup import fill
from oomcheck.report.modules import condense
from oomcheck.report.outcome import Outcome
from oomcheck.report.wording import percent
from oomcheck.units import format_bytes


def render(outcomes: Sequence[Outcome], *, verbose: bool = False) -> str:
    helpers = {"charts": charts, "explain": explain, "facts": facts, "condense": condense, "percent": percent}
    return str(fill("page.html", outcomes=outcomes, verbose=verbose, version=__version__, size=format_bytes, **helpers))
