"""`oomcheck run`."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from oomcheck.cli import files, options
from oomcheck.cli.destinations import Format, destinations
from oomcheck.cli.exits import Exit, complain
from oomcheck.cli.jobs import job_of
from oomcheck.cli.standard_error import at_once
from oomcheck.cli.terminal import screen_for, working
from oomcheck.errors import InputError
from oomcheck.report.outcome import Outcome, worst

if TYPE_CHECKING:
    from oomcheck.result import Result
    from oomcheck.result.baseline import BaselineComparison

    Compare = Callable[[Result], BaselineComparison | None]


def run(
    configs: Annotated[
        list[str], Argument(metavar="CONFIG", help="YAML files that describe jobs, or -- and the command that trains.")
    ],
    gpu: options.Gpu = None,
    batch_size: options.BatchSize = None,
    assignments: options.Assignments = None,
    strict: Annotated[bool, Option("--strict", help="Exit with 1 after tight too.")] = False,
    format: Annotated[
        Format | None, Option("--format", "-f", help="The default is text, or what the name of --output suggests.")
    ] = None,
    output: options.Output = None,
    also: Annotated[
        list[str] | None, Option("--also", metavar="FORMAT=FILE", help="Write a further report. May be repeated.")
    ] = None,
    baseline: Annotated[
        str | None, Option("--baseline", metavar="FILE", help="Show what grew since this JSON report.")
    ] = None,
    max_growth: Annotated[
        str | None, Option("--max-growth", metavar="LIMIT", help="Exit with 1 if the peak grew more: 5% or 200MiB.")
    ] = None,
    snapshot: Annotated[
        str | None, Option("--snapshot", metavar="FILE", help="Write the worst step for PyTorch's memory viewer.")
    ] = None,
    no_search: Annotated[bool, Option("--no-search", help="Skip the safe batch, length and card.")] = False,
    no_remedies: Annotated[bool, Option("--no-remedies", help="Skip the remedies.")] = False,
    no_cache: options.NoCache = False,
    allow_network: options.AllowNetwork = False,
    unguarded: options.Unguarded = False,
    allow_doubts: options.AllowDoubts = False,
    rehearse: Annotated[
        str | None, Option("--rehearse", metavar="N|all", help="The steps of a script that run before any is skipped.")
    ] = None,
    verbose: Annotated[bool, Option("--verbose", "-v", help="Show everything, and what a script printed.")] = False,
) -> None:
    """Say whether each job fits its card, and what to change if not.

    Exit codes: 0 fits or tight, 1 oom, 2 bad input, 3 unknown, 4 a fault in oomcheck.
    """
    from oomcheck import api

    jobs = [job_of(each) for each in configs]
    targets = destinations(format, output, also or [])
    if snapshot is not None and len(configs) > 1:
        raise InputError("--snapshot takes one config", "Run each config on its own.")
    for path in (snapshot, *(target.path for target in targets)):
        files.check_writable(path, [file for job in jobs for file in job.files])
    compare = _comparer(baseline, max_growth)
    check = partial(
        api.check,
        overrides=options.overrides(
            [*([f"rehearse={rehearse}"] if rehearse else []), *(assignments or [])], gpu, batch_size
        )
        | options.permissions(allow_network, unguarded, allow_doubts),
        search=not no_search,
        remedies=not no_remedies,
        details=bool(snapshot) or any(target.format is Format.html for target in targets),
        cache=not no_cache,
    )
    outcomes: list[Outcome] = []
    try:
        for job in jobs:
            outcomes.append(Outcome(job.name, strict=strict, is_command=job.is_command))
            _check(
                outcomes, partial(check, job.source), compare, titled=len(jobs) > 1, is_brief=no_search and no_remedies
            )
    except Exit:  # a signal, after which the verdicts so far are still worth having
        if targets[-1].path is None and (known := [each for each in outcomes if each.result]):
            targets[-1].send(known, verbose=verbose)
        raise
    if snapshot:
        _write_snapshot(snapshot, outcomes[0])
    for target in targets:
        target.send(outcomes, verbose=verbose)
    if targets[-1].path:
        _summarise(outcomes)
    raise Exit(worst(outcome.exit_code for outcome in outcomes))


def _comparer(baseline: str | None, max_growth: str | None) -> "Compare | None":
    if baseline is None:
        if max_growth is not None:
            raise InputError("--max-growth has nothing to compare with", "Add --baseline FILE.")
        return None
    from oomcheck.result.baseline import MaxGrowth, compare, load_baseline

    limit = None if max_growth is None else MaxGrowth.parse(max_growth)
    return partial(compare, baseline=load_baseline(baseline), max_growth=limit)


def _check(
    outcomes: list[Outcome], check: Callable[..., "Result"], compare: "Compare | None", *, titled: bool, is_brief: bool
) -> None:
    """Fills the last outcome in, as far as it is known. Whatever goes wrong with one config, the others are checked."""
    outcome = outcomes[-1]
    title = outcome.name if titled else ""
    try:
        with at_once() as say, working(title) as progress:

            def on_verdict(result: "Result") -> None:
                note = "The check was stopped before its searches and remedies were over."
                outcomes[-1] = replace(outcome, result=replace(result, notes=[note, *result.notes]))
                if progress:
                    progress.show_verdict(result)
                elif not is_brief:
                    say(f"{title}: " * titled + f"{result.verdict.upper()}  {result.reason}")

            result = check(progress=progress, on_verdict=on_verdict)
        outcomes[-1] = outcome = replace(outcome, result=result)
        outcomes[-1] = replace(outcome, comparison=compare(result)) if compare else outcome
    except Exception as error:
        if isinstance(error, InputError) and titled and not outcome.is_command:
            error.file = error.file or outcome.name
        complain(error)
        outcomes[-1] = replace(outcome, error=error)


def _write_snapshot(path: str, outcome: Outcome) -> None:
    import pickle

    if outcome.result and outcome.result.details:
        files.write_whole(path, pickle.dumps(outcome.result.details.snapshot, protocol=4))
    elif outcome.result:
        print("No snapshot was written, since the job could not be traced.", file=sys.stderr)


def _summarise(outcomes: Sequence[Outcome]) -> None:
    """When the report goes to a file, the log still shows why the exit code is what it is."""
    from oomcheck.report.text import summary

    if any(outcome.result for outcome in outcomes):
        screen = screen_for(sys.stderr)
        summary(screen, outcomes)
        print(screen.text(), end="", file=sys.stderr)
