"""The manual's page of settings, made from their definitions. `thinwire settings` prints it."""

import ast
import inspect
from itertools import pairwise

from fl_app.config.definitions import SECTIONS, Section
from fl_app.config.types import shown

_INTRODUCTION = """\
# Settings

<!-- Made by `thinwire settings` from fl_app/definitions.py. -->

A setting has the same key everywhere:

```sh
thinwire run my-run.toml -c seed=1 -c 'uplink=uniform(bits=8)'   # -c wins over the file
flwr run . --stream -c "seed=1 uplink='uniform(bits=8)'"
```

A file holds `key = value` lines, and may also give `nodes`.
`simulations/experiments/` has examples.
Relative paths, in a file too, start where you stand.

Codecs, partitions, schedules and optimizers are written `name` or `name(key=value, …)`. The text
is parsed and never evaluated. `module:name(…)` names a codec, partition, schedule or model of your
own, in a module that is installed or lies where you stand.
"""


def _meanings(section: type[Section]) -> dict[str, str]:
    """Return the text that follows each field, which Python itself does not keep."""
    [definition] = ast.parse(inspect.getsource(section)).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(text.value).split())
        for field, text in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def _section(section: type[Section]) -> str:
    title, _, prose = inspect.cleandoc(section.__doc__ or "").partition("\n\n")
    rows, meanings = ["| key | default | meaning |", "| --- | --- | --- |"], _meanings(section)
    for name, field in section.model_fields.items():
        default = shown(field.default)
        rows.append(f"| `{field.alias}` | {f'`{default}` ' if default else ''}| {meanings[name]} |")
    return "\n\n".join(filter(None, [f"## {title.rstrip('.')}", prose, "\n".join(rows)])) + "\n"


def page() -> str:
    """Return the page as Markdown."""
    return "\n".join([_INTRODUCTION, *(_section(section) for section in SECTIONS)])
