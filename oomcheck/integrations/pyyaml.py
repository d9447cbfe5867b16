"""PyYAML's safe dumper goes by a value's exact type, and so would refuse an unknown number."""

from typing import Any

from oomcheck.meta.values.numbers import UnknownFloat, UnknownInteger
from oomcheck.patching import when_imported


def _teach(yaml: Any) -> None:
    for dumper in (yaml.SafeDumper, yaml.Dumper):
        dumper.add_representer(UnknownFloat, lambda self, value: self.represent_float(value.real))
        dumper.add_representer(UnknownInteger, lambda self, value: self.represent_int(value.real))


def install() -> None:
    when_imported("yaml", _teach)
