"""Reading YAML by a schema of ours.

YAML's own typing turns `no` into False and `1.10` into 1.1, so files are only composed into
nodes, and each scalar reaches its reader as the text that was written.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import yaml

from schedload._model.errors import UsageError, suggestion
from schedload._model.fields import check_fields, field_from_text
from schedload._model.text import parse_name
from schedload._model.units import MAX_NUMBER, is_endless

Reader = Callable[[yaml.Node, str], Any]

# Far above any real configuration; it stops a wrong path from being parsed for minutes.
MAX_FILE_BYTES = 1024 * 1024

# Invisible characters that come with text pasted from a web page or a chat.
_ODD_SPACES = "\u00a0\u2002\u2003\u2007\u2009\u200b\u202f\u2060\u3000"
_PASTING_SLIPS = {
    f"^[^#\n]*[{_ODD_SPACES}]": "has a no-break space, or the like; retype it as a plain one",
    "^[^#\n]*[\u2018\u2019\u201c\u201d]": "has curly quotes; retype them as straight ones",
    "^ *\t": "is indented with a tab; use spaces",
    "^```": "is a Markdown fence; remove it",
}


class ConfigError(UsageError):
    """A fault in a configuration file, already labelled with its file and line."""


def fault(node: yaml.Node, message: str) -> ConfigError:
    return ConfigError(f"{node.start_mark.name}:{node.start_mark.line + 1}: {message}")


def _blaming(node: yaml.Node, parse: Callable[..., Any], *arguments: object) -> Any:
    try:
        return parse(*arguments)
    except UsageError as error:
        raise fault(node, str(error)) from None


def _is_blank(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def _is_quoted(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and bool(node.style)


def _text(node: yaml.Node, what: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise fault(node, f"{what} must be a single value")
    # A key that starts with an odd space was meant to be indented, so that stays a fault.
    return str(node.value) if _is_quoted(node) else str(node.value).rstrip(_ODD_SPACES + " ")


def _value(node: yaml.Node, what: str) -> str:
    text = _text(node, what)
    return text if _is_quoted(node) else text.lstrip(_ODD_SPACES + " ")


def entries(node: yaml.Node, what: str) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    """The key and value nodes of a mapping, by key. A repeated key is an error."""
    if _is_blank(node):
        return {}
    if not isinstance(node, yaml.MappingNode):
        raise fault(node, f"{what} must be `key: value` lines")
    found: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    for key_node, value_node in node.value:
        key = _text(key_node, "a key")
        if key in found:
            first_line = found[key][0].start_mark.line + 1
            raise fault(key_node, f"{key} is given twice; it is also on line {first_line}")
        found[key] = (key_node, value_node)
    return found


def scalar(parse: Callable[[str, str], Any]) -> Reader:
    """One value, typed by `parse(text, what)`."""
    return lambda node, what: _blaming(node, parse, _value(node, what), what)


def or_unlimited(read: Reader, no_limit: object = MAX_NUMBER) -> Reader:
    """A limit. The word `unlimited` gives `no_limit`."""
    return lambda node, what: no_limit if is_endless(node.value) else read(node, what)


def path(node: yaml.Node, what: str) -> str:
    """A relative path starts at the file that names it, so a folder of files can be moved whole."""
    text = _value(node, what)
    if not text or "\0" in text:
        raise fault(node, f"{what} must be a path")
    if (text := os.path.expanduser(text)).startswith("~"):
        raise fault(node, f"{what}: there is no home directory {text.partition('/')[0]}")
    whole = os.path.join(os.path.dirname(node.start_mark.name), text)
    whole = whole if os.path.isabs(whole) else os.path.join(os.getcwd(), whole)
    # normpath would also drop `..`, which means something else after a symbolic link.
    return "/" + "/".join(part for part in whole.split("/") if part not in ("", "."))


def list_of(read_item: Reader) -> Reader:
    """A list; one value alone is a list of one."""

    def read(node: yaml.Node, what: str) -> list[Any]:
        if _is_blank(node):
            return []
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        return [read_item(item, what) for item in items]

    return read


def named(read_value: Reader, parse_key: Callable[[str, str], str] = parse_name) -> Reader:
    """A mapping whose keys the site chooses."""

    def read(node: yaml.Node, what: str) -> dict[str, Any]:
        values = {}
        for key, (key_node, value_node) in entries(node, what).items():
            name = _blaming(key_node, parse_key, key, f"a name in {what}")
            values[name] = read_value(value_node, name)
        return values

    return read


def section(readers: Mapping[str, Reader], *, required: tuple[str, ...] = ()) -> Reader:
    """A mapping with fixed keys. The result holds only the keys that were given."""

    def read(node: yaml.Node, what: str) -> dict[str, Any]:
        values = {}
        for key, (key_node, value_node) in entries(node, what).items():
            if key not in readers:
                hint = suggestion(key, readers) or f"; the keys are {', '.join(readers)}"
                raise fault(key_node, f"unknown key {key}{hint}")
            values[key] = readers[key](value_node, key)
        for key in required:
            if key not in values:
                raise fault(node, f"{what} needs {key}")
        return values

    return read


def host_fields(node: yaml.Node, what: str) -> dict[str, Any]:
    """Host fields, typed like `field=value` words. Quotes keep a site's own field as text."""
    fields: dict[str, Any] = {}
    for name, (key_node, value_node) in entries(node, what).items():
        text = _value(value_node, name)
        if _is_quoted(value_node):
            fields |= _blaming(key_node, check_fields, {name: text})
        else:
            fields[name] = _blaming(key_node, field_from_text, name, text)
    return fields


def load(filename: str, read: Reader) -> dict[str, Any]:
    """Read a file whose top level is the section `read`. Any fault is a ConfigError."""
    try:
        with open(filename, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {filename}: {error.strerror}", cause="unreadable") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{filename} is larger than the limit of {MAX_FILE_BYTES} bytes")
    try:
        return parse(filename, data, read)
    except ConfigError as error:
        raise ConfigError(f"{error}{_pasting_slip(data.decode(errors='replace'))}") from None


def _pasting_slip(text: str) -> str:
    """Name the first such character and its line. YAML's own message does neither."""
    for pattern, words in _PASTING_SLIPS.items():
        if found := re.search(pattern, text, re.MULTILINE):
            line = text.count("\n", 0, found.start()) + 1
            return f" (line {line} {words})"
    return ""


def parse(filename: str, data: bytes, read: Reader) -> dict[str, Any]:
    try:
        loader = yaml.SafeLoader(data)
        loader.name = filename
        root = loader.get_single_node()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{filename}:{line}: not valid YAML: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{filename}: {error.reason}; save it as UTF-8") from None
    except RecursionError:
        raise ConfigError(f"{filename} is nested too deeply") from None
    values: dict[str, Any] = {} if root is None else read(root, "the file")
    return values
