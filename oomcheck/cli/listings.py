"""`oomcheck gpus` and `oomcheck schema`."""

import sys
from dataclasses import asdict

from oomcheck.cli import files, options
from oomcheck.cli.terminal import screen_for, show


def gpus(format: options.PlainFormat = options.TextOrJson.text) -> None:
    """List the cards that --gpu can name."""
    from oomcheck.gpus import catalogue
    from oomcheck.report.gpus import render
    from oomcheck.report.json import dumps

    if format is options.TextOrJson.json:
        show(dumps([asdict(card) for card in catalogue()]))
    else:
        show(render(catalogue(), screen_for(sys.stdout)))


def schema(output: options.Output = None) -> None:
    """Print the JSON Schema of a config, for editors."""
    from oomcheck.config import json_schema
    from oomcheck.report.json import dumps

    files.deliver(dumps(json_schema()), output)
