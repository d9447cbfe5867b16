"""Describes what users depend on as plain data, and lists what a later description breaks of an earlier one.

`pinned/` holds the descriptions of commit 2c200c7, and `project/baseline.json` is a report that it wrote. The files
with `41aaaa2` in their names are that commit's. A failing test is no reason to change them. After a release, pin its
additions with `PYTHONPATH=tests python -m released.surface`, add new Hugging Face tasks to `pinned/tasks.json`, and
leave the baseline as it is.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import types
import typing
from collections import defaultdict
from pathlib import Path
from unittest import mock

from checking import shared_tracer

import oomcheck
from oomcheck import api
from oomcheck.cli import main
from oomcheck.result import details

HERE = Path(__file__).resolve().parent
RUNS = {
    "fits": "run fits.yaml",
    "oom": "run oom.yaml",
    "baseline": "run fits.yaml --batch-size 16 --baseline baseline.json --no-search",
    "others": "run dynamic.yaml doubt.yaml",
    "leak": "run leak.yaml --no-search --no-remedies",
    "unknown": "run unknown.yaml",
    "bad": "run bad.yaml fits.yaml",
    "explain": "explain oom.yaml",
    "sweep": "sweep fits.yaml --gpus t4 --vary data.seed=0,1",
    "sweep-dynamic": "sweep dynamic.yaml --gpus t4",
    "sweep-doubt": "sweep doubt.yaml --gpus t4",
    "gpus": "gpus",
}
"""Between them, these give a value other than null to every JSON field that can have one."""
KEYED_BY_THE_JOB = re.compile(r"(\.(modules|dims|set|at|ranges)|module_tree\.breakdown|step_timeline\.categories)$")


def pinned(name):
    return json.loads((HERE / "pinned" / f"{name}.json").read_text())


class Project:
    """A copy of `project/`, in which the command line runs with a cache of its own."""

    def __init__(self, folder):
        self.folder = Path(shutil.copytree(HERE / "project", Path(folder) / "project"))
        self.cache = Path(folder) / "cache"
        self._done = {}

    def start(self, arguments, stdout=subprocess.PIPE):
        path = os.pathsep.join(filter(None, [str(HERE.parents[1]), os.environ.get("PYTHONPATH")]))
        environment = {**os.environ, "OOMCHECK_CACHE_DIR": str(self.cache), "PYTHONPATH": path}
        command = [sys.executable, "-m", "oomcheck", *arguments.split()]
        return subprocess.run(
            command, cwd=self.folder, env=environment, stdout=stdout, stderr=subprocess.PIPE, text=True
        )

    def run(self, arguments):
        """In this process and with the tests' own worker, since starting one takes longer than these traces."""
        if arguments not in self._done:
            before, output = os.getcwd(), io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
            tracer = contextlib.nullcontext(shared_tracer(False, False))
            os.chdir(self.folder)
            try:
                with mock.patch.object(api, "Tracer", return_value=tracer), contextlib.redirect_stdout(output):
                    main(arguments.split())
            except SystemExit as stop:
                printed = output.buffer.getvalue().decode()
                self._done[arguments] = subprocess.CompletedProcess(arguments, stop.code, printed)
            finally:
                os.chdir(before)
        return self._done[arguments]

    def document(self, arguments):
        done = self.run(arguments)
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    def report(self, name):
        return self.document(f"{RUNS[name]} --format json")


def breaks(before, now):
    """Both map a name to its facts. Under `accepts` there may be more than before; any other fact must be the same."""
    found = []
    for name, facts in before.items():
        if name not in now:
            found.append(f"{name} is gone")
            continue
        for fact, value in facts.items():
            present = now[name].get(fact, "missing")
            if fact == "accepts":
                found += [f"{name} no longer accepts {form}" for form in value if not _accepted(form, present)]
            elif present != value and (fact, present) != ("required", False):
                found.append(f"{name}: {fact} was {value!r} and is {present!r}")
    for name, facts in now.items():
        if name not in before and facts.get("required") and name.rpartition(" ")[0] in before:
            found.append(f"{name} is new and required")
    return found


def _accepted(form, forms):
    """A form is a name, or a type with bounds, which may widen."""
    if isinstance(form, str):
        return form in forms
    return any(isinstance(other, dict) and _covers(other, form) for other in forms)


def _covers(wide, narrow):
    def holds(key, limit):
        if key in ("minimum", "exclusiveMinimum"):
            return key in narrow and limit <= narrow[key]
        if key in ("maximum", "exclusiveMaximum"):
            return key in narrow and limit >= narrow[key]
        return limit == narrow.get(key)

    return all(holds(key, limit) for key, limit in wide.items())


def python_api():
    found = {}
    for name in oomcheck.__all__:
        value = getattr(oomcheck, name)
        if inspect.isclass(value):
            found |= _class(name, value)
        elif callable(value):
            found |= _function(name, value)
        else:
            found[name] = {}
    errors = oomcheck.InputError(""), oomcheck.TraceError(""), oomcheck.PredictedOverflow(oomcheck.Result("oom", ""))
    return found | {f"{type(error).__name__}.{name}": {} for error in errors for name in vars(error) if name[0] != "_"}


def _class(name, cls):
    found = _function(name, cls) if inspect.isfunction(cls.__init__) else {name: {}}
    for base in cls.__mro__[1:-1]:
        if base.__module__ == "builtins" or base.__name__ in oomcheck.__all__:
            found[f"{name} is a {base.__name__}"] = {}
    for member, value in inspect.getmembers(cls):
        if member.startswith("_") or hasattr(Exception, member):
            continue
        if inspect.isfunction(value):
            found |= _function(f"{name}.{member}", value)
        elif isinstance(value, property):
            found[f"{name}.{member}"] = {}
    if dataclasses.is_dataclass(cls):
        found |= _fields(name, cls, ())
        # Only oomcheck makes these, so a new field may go anywhere among the others.
        for field in dataclasses.fields(cls):
            found.pop(f"{name} {field.name}")
    return found


def _function(name, function):
    found = {name: {}}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        facts = {"required": parameter.default is parameter.empty and not parameter.kind.name.startswith("VAR")}
        if parameter.default is not parameter.empty:
            facts["default"] = repr(parameter.default)
        if parameter.kind is not parameter.KEYWORD_ONLY:
            facts["position"] = position
        facts["by_name"] = parameter.kind is not parameter.POSITIONAL_ONLY
        # The names of oomcheck's own aliases are not public, so only the standard types are held.
        words = re.findall(r"\b(?:bool|int|float|str|None|Mapping|Sequence)\b", str(parameter.annotation))
        found[f"{name} {parameter.name}"] = {**facts, "accepts": sorted(set(words))}
    return found


NAMES = vars(inspect.getmodule(oomcheck.Result)) | vars(details)


def _fields(path, cls, outer):
    """By the attributes that lead to them, since the classes below an exported one may move or change their names."""
    found = {}
    hints = typing.get_type_hints(cls, localns=NAMES)
    for field in dataclasses.fields(cls):
        found[f"{path}.{field.name}"] = {"type": _type_name(hints[field.name])}
        for inner in _records(hints[field.name]):
            if inner not in (*outer, cls):
                found |= _fields(f"{path}.{field.name}", inner, (*outer, cls))
    return found


def _resolved(hint):
    """Python 3.10 leaves the name in `list["Buffer"]` a string."""
    return NAMES.get(hint, hint) if isinstance(hint, str) else hint


def _records(hint):
    hint = _resolved(hint)
    if dataclasses.is_dataclass(hint):
        return [hint]
    return [record for argument in typing.get_args(hint) for record in _records(argument)]


def _type_name(hint):
    """A string that becomes a `Literal` or an enum of strings is still a string to its reader."""
    hint = _resolved(hint)
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        return _type_name(type(arguments[0]))
    if origin in (typing.Union, types.UnionType):
        return " | ".join(sorted(set(map(_type_name, arguments))))
    if origin:
        return f"{origin.__name__}[{', '.join(map(_type_name, arguments))}]"
    if dataclasses.is_dataclass(hint):
        return "record"
    if inspect.isclass(hint) and issubclass(hint, str):
        return "str"
    return "None" if hint is type(None) else getattr(hint, "__name__", str(hint))


def command_line(project):
    """Read from `--help`, since Typer's own objects differ between its versions."""
    found = {}
    commands = [name for name, _ in _entries(project.run("--help").stdout, "Commands")]
    for command in ("", *commands):
        name, text = f"oomcheck {command}".strip(), project.run(f"{command} --help".strip()).stdout
        found[name] = {}
        for number, (_, said) in enumerate(_entries(text, "Arguments"), 1):
            several = ["several"] * text.splitlines()[0].endswith("...")
            found[f"{name} argument-{number}"] = {"required": "required]" in said, "accepts": several}
        for head, said in _entries(text, "Options"):
            flags, value = re.fullmatch(r"(-[\w-]+(?:(?:,| /) -[\w-]+)*) ?(.*)", head).groups()
            found |= {f"{name} {flag}": _option(value, said) for flag in re.findall(r"-[\w-]+", flags)}
    return found


def _entries(text, heading):
    """The two columns of a section of a help page."""
    section = text.partition(f"\n{heading}:\n")[2].partition("\n\n")[0]
    columns = [re.split(r"\s{2,}", entry.strip()) for entry in re.split(r"\n(?=  \S)", section) if entry]
    return [(head, " ".join(rest)) for head, *rest in columns]


def _option(value, said):
    if not value:
        accepts = ["no value"]
    elif "|" in value:
        accepts = value.strip("<>[]").split("|")
    else:
        limits = {"minimum": re.search(r"x>=(\d+)|(\d+)<=x", said), "maximum": re.search(r"x<=(\d+)", said)}
        accepts = [{"type": "value", **{key: int(limit[limit.lastindex]) for key, limit in limits.items() if limit}}]
    facts = {"required": "required]" in said, "accepts": accepts + ["several"] * ("May be repeated" in said)}
    default = re.search(r"\[default: ([^];]+)", said)
    return {**facts, "default": default[1]} if default else facts


def config_keys(project):
    schema = project.document("schema")
    found = defaultdict(lambda: {"accepts": []})

    def visit(key, described):
        if "default" in described:
            found[key]["default"] = described["default"]
        if "$ref" in described:
            visit(key, schema["$defs"][described["$ref"].rpartition("/")[2]])
        elif "anyOf" in described:
            for form in described["anyOf"]:
                visit(key, form)
        elif "enum" in described or "const" in described:
            found[key]["accepts"] += map(str, described.get("enum") or [described["const"]])
        else:
            kept = ("type", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
            found[key]["accepts"].append({name: described[name] for name in kept if name in described})
            for name, inner in described.get("properties", {}).items():
                visit(f"{key}.{name}", inner)
            for suffix, name in ((".*", "additionalProperties"), ("[]", "items")):
                if isinstance(described.get(name), dict):
                    visit(key + suffix, described[name])

    for key, described in schema["properties"].items():
        visit(key, described)
    return dict(found)


def cards(project):
    return {card["key"]: {"accepts": card["aliases"]} for card in project.report("gpus")}


def json_fields(project):
    """The types that each field has in the reports of `RUNS`."""
    found = defaultdict(set)
    names = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}

    def visit(path, value):
        if value is not None:
            found[path].add(names[type(value)])
        if isinstance(value, list):
            for item in value:
                visit(f"{path}[]", item)
        elif isinstance(value, dict) and not path.endswith(".set"):
            for key, item in value.items():
                if key in ("results", "children"):
                    # Their entries have the layout of the object that holds them.
                    found[f"{path}.{key}"].add(names[type(item)])
                    for entry in item:
                        visit(path, entry)
                else:
                    field = f"{path}.{'*' if KEYED_BY_THE_JOB.search(path) else key}"
                    found.setdefault(field, set())
                    visit(field, item)

    for name, arguments in RUNS.items():
        visit(arguments.split()[0], project.report(name))
    # `explain` prints the fields of `run` too, and leaves null those that only a search fills.
    return {path: {"type": sorted(kinds)} if kinds else {} for path, kinds in found.items()}


def describe(project):
    return {
        "python-api": python_api(),
        "command-line": command_line(project),
        "config-keys": config_keys(project),
        "cards": cards(project),
        "json-fields": json_fields(project),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for part, description in describe(Project(temporary)).items():
            lines = (f"  {json.dumps(name)}: {json.dumps(facts)}" for name, facts in sorted(description.items()))
            (HERE / "pinned" / f"{part}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
