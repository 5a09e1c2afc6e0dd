"""The notation `name(key=value, …)` shared by codecs, partitions, schedules and optimizers.

`module:name(…)` names something of the user's own. The text is parsed, never evaluated.
"""

import ast
import difflib
import importlib
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pydantic import ValidationError

from thinwire_link.common.errors import InputError, describe

_CALL = re.compile(r"([\w.]+:[\w.]+|[\w-]+)\s*(\(.*\))?", re.DOTALL)
_MAX_LENGTH = 1000
_WORDS = {"true": True, "false": False}


def parse_call(text: str) -> tuple[str, dict[str, Any]]:
    """Split `text` into a name and its options. A bare word is a string.

    >>> parse_call("topk(fraction=0.01, bits=8)")
    ('topk', {'fraction': 0.01, 'bits': 8})
    >>> parse_call("groups(key=recording)")
    ('groups', {'key': 'recording'})
    """
    malformed = InputError(f"{text[:80]!r} is not of the form name or name(key=value, …)")
    match = _CALL.fullmatch(text.strip()) if len(text) <= _MAX_LENGTH else None
    if match is None:
        raise malformed
    try:
        call = ast.parse("f" + (match[2] or "()"), mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
            raise malformed
        options = {keyword.arg: _value(keyword.value) for keyword in call.keywords if keyword.arg}
    except (SyntaxError, ValueError, TypeError):
        raise malformed from None
    if len(options) != len(call.keywords):
        raise malformed
    return match[1], options


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.Name):
        return _WORDS.get(node.id, node.id)
    return ast.literal_eval(node)


def lookup(name: str, known: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    """Return the built-in called `name`, or import the user's `module:name`."""
    if ":" not in name:
        if name.lower() not in known:
            raise InputError(f"unknown name {name!r}{suggestion(name, known)}")
        return known[name.lower()]
    module_name, _, attribute = name.partition(":")
    module_name = module_name.removesuffix(".py")
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise InputError(f"cannot import {module_name!r}: {describe(error)}") from error
    found: Callable[..., Any] | None = getattr(module, attribute, None)
    if found is None or not callable(found):
        source = getattr(module, "__file__", None) or module_name
        raise InputError(f"{source} has no function or class {attribute!r}")
    return found


def build(text: str, known: Mapping[str, Callable[..., Any]]) -> Any:
    """Call what `text` names with the options that it gives."""
    name, options = parse_call(text)
    factory = lookup(name, known)
    signature = inspect.signature(factory)
    try:
        signature.bind(**options)
    except TypeError as error:
        accepted = ", ".join(signature.parameters) or "no options"
        raise InputError(f"{text}: {error}; {name} takes {accepted}") from None
    try:
        return factory(**options)
    except ValidationError as error:
        raise InputError(f"{text}: {'; '.join(complaints(error))}") from None
    except Exception as error:
        raise InputError(f"{text}: {describe(error)}") from error


def build_function(text: str, known: Mapping[str, Callable[..., Any]], *, arguments: int) -> Any:
    """Do as `build`, but take a bare name for the result itself if it needs so many `arguments`."""
    name, options = parse_call(text)
    found = lookup(name, known)
    needed = [p for p in inspect.signature(found).parameters.values() if p.default is p.empty]
    positional = [p for p in needed if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if not options and inspect.isfunction(found) and len(positional) == arguments:
        return found
    return build(text, known)


def names_a_module(text: str) -> bool:
    """Whether building `text` would import a module.

    >>> [names_a_module(text) for text in (" mine:plan(a=1)", "ring", "a/b:c.csv")]
    [True, False, False]
    """
    return bool((match := _CALL.fullmatch(text.strip())) and ":" in match[1])


def is_path(text: str) -> bool:
    """Tell a file's path from a name.

    >>> [is_path(text) for text in ("plan.csv", "a/b (1)", "mine:plan", "ring", "f(x=0.5)")]
    [True, True, False, False, False]
    """
    return not _CALL.fullmatch(text.strip()) and bool(re.search(r"[/\\]|\.[A-Za-z]\w*$", text))


def complaints(error: ValidationError) -> list[str]:
    """Return one line for each invalid key."""
    lines: dict[str, str] = {}
    for item in error.errors():
        key = str(item["loc"][0]) if item["loc"] else ""
        if item["type"] == "value_error":
            problem = str(item["ctx"]["error"])
        elif item["type"] == "missing":
            problem = "it is missing"
        else:
            problem = f"{item['msg'].removeprefix('Input ')}, not {item['input']!r}"
        lines.setdefault(key, f"{key}: {problem}" if key else problem)
    return list(lines.values())


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return the end of an error message: the nearest known name, or all of them."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(name.lower(), names, n=1):
        return f"; did you mean {nearest[0]!r}?"
    return f"; choose from {', '.join(names)}"
