"""YAML text to a tree with line numbers."""

import re
from pathlib import Path
from typing import Any

import yaml

from oomcheck.config.encoding import detect_encoding, without_fences
from oomcheck.config.limits import MAX_DEPTH, MAX_FILE_BYTES, MAX_VALUES
from oomcheck.config.tree import ConfigTree, KeySource
from oomcheck.errors import InputError

_TAG = "tag:yaml.org,2002:"
_UNTAGGED = "untagged"
_WORDS = {
    **dict.fromkeys(("", "~", "null"), None),
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **{".inf": float("inf"), "-.inf": float("-inf"), ".nan": float("nan")},
}
_DIGITS = r"[0-9](?:_?[0-9]){0,99}"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_SYNTAX_REMEDY = (
    "Check the indentation and the brackets here, and put quotes around text that holds any of [ ] { } , : # %."
)


class _Composer(yaml.SafeLoader):
    """Builds nodes, leaves the type of a bare scalar open, and stops at the nesting limit."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(None, None, f"it nests deeper than {MAX_DEPTH} levels", self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return _UNTAGGED


def read_file(path: Path) -> ConfigTree:
    origin = KeySource(path.absolute().parent, str(path))
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read the config: {reason}", "Give the path of a YAML file.", file=str(path)) from None
    if len(content) > MAX_FILE_BYTES:
        remedy = "Check that this is the config, and not a data file."
        raise InputError(f"a config may hold {MAX_FILE_BYTES // 1024} KiB at most", remedy, file=str(path))
    encoding = detect_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        text = content.decode("cp1252" if encoding == "utf-8-sig" else encoding, "replace")
    return read_text(without_fences(text), origin)


def read_text(text: str, origin: KeySource) -> ConfigTree:
    text = text.replace("\N{NO-BREAK SPACE}", " ").rstrip("\x1a")
    try:
        documents = [node for node in yaml.compose_all(text, _Composer) if node.value != ""]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        opened = error.context_mark and mark and error.context_mark.line != mark.line
        context = (
            f" ({error.context}, from line {error.context_mark.line + 1})" if opened and error.context_mark else ""
        )
        remedy = "Indent with spaces, not tabs." if "\\t" in str(error.problem) else _SYNTAX_REMEDY
        line = mark.line + 1 if mark else None
        raise InputError(f"not valid YAML: {error.problem}{context}", remedy, file=origin.file, line=line) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError("this is not text", "Save the config as UTF-8.", file=origin.file, line=line) from None
    except (ValueError, OverflowError):
        remedy = "Use single quotes around text with backslashes."
        raise InputError("not valid YAML: a \\U escape names no character", remedy, file=origin.file) from None
    if len(documents) > 1:
        line = documents[1].start_mark.line + 1
        raise InputError("a second YAML document starts here", "Keep one job in a file.", file=origin.file, line=line)
    return _Builder(origin).build(documents[0], ()) if documents else ConfigTree(None, origin)


def _bare_scalar(text: str) -> Any:
    """The value of a scalar without quotes.

    Numbers are read as in YAML 1.2: `1e-4` is a float, `010` is ten, and `1:30` is text.
    """
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    if re.fullmatch(r"0x[0-9a-fA-F]{1,32}", text):
        return int(text, 16)
    return float(text) if _FLOAT.fullmatch(text) else text


class _Builder:
    def __init__(self, origin: KeySource) -> None:
        self.origin = origin
        self.values = 0

    def build(self, node: yaml.Node, path: tuple[str, ...], named_at: yaml.Node | None = None) -> ConfigTree:
        """The tree of a node. Its line is that of the key `named_at`, if there is one."""
        self.values += 1
        if self.values > MAX_VALUES or len(path) > MAX_DEPTH:
            problem = f"the config expands to more than {MAX_VALUES:,} values or {MAX_DEPTH} levels"
            raise self.error(node, path[:1], problem, "Remove the aliases that repeat or contain one another.")
        origin = self.origin._replace(line=(named_at or node).start_mark.line + 1)
        tag = node.tag.removeprefix(_TAG)
        if isinstance(node, yaml.MappingNode) and tag in (_UNTAGGED, "map"):
            return ConfigTree(self.mapping(node, path), origin)
        if isinstance(node, yaml.SequenceNode) and tag in (_UNTAGGED, "seq", "python/tuple"):
            return ConfigTree([self.build(item, (*path, str(index))) for index, item in enumerate(node.value)], origin)
        if isinstance(node, yaml.ScalarNode) and tag in (_UNTAGGED, "str", "int", "float", "bool", "null"):
            is_text = tag == "str" or (tag == _UNTAGGED and node.style is not None)
            value = node.value if is_text else _bare_scalar(node.value)
            return ConfigTree(float(value) if tag == "float" and isinstance(value, int) else value, origin)
        raise self.error(node, path, f"the YAML tag {tag} is not supported", "Write a plain value.")

    def mapping(self, node: yaml.MappingNode, path: tuple[str, ...]) -> dict[Any, ConfigTree]:
        """The children of a mapping, with those that `<<` merges in. A key that is set twice is refused."""
        inherited: dict[Any, ConfigTree] = {}
        own: dict[Any, ConfigTree] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise self.error(key_node, path, "a key must be a name", "Write `name: value`.")
            key = key_node.value
            value = self.build(value_node, (*path, key), key_node)
            if key_node.style is None and _INTEGER.fullmatch(key):
                key = int(key)
            if key == "<<":
                for source in value.value if isinstance(value.value, list) else [value]:
                    if not isinstance(source.value, dict):
                        raise self.error(key_node, path, "`<<` merges mappings only", "Give it a mapping's alias.")
                    inherited = {**source.value, **inherited}
            elif key in own:
                problem = f"the key is set twice, first on line {own[key].origin.line}"
                raise self.error(key_node, (*path, str(key)), problem, "Keep one of them.")
            else:
                own[key] = value
        return {**inherited, **own}

    def error(self, node: yaml.Node, path: tuple[str, ...], problem: str, remedy: str) -> InputError:
        return InputError(problem, remedy, file=self.origin.file, line=node.start_mark.line + 1, key=".".join(path))
