"""The manual's page of settings and their table in pyproject.toml, made from the declarations.

`thinwire settings` prints the page. In a checkout, this writes both files:

    python -m thinwire.cli.settings_page
"""

import inspect
import re
from pathlib import Path

import tomli_w
from pydantic.fields import FieldInfo

from fl_app.config import CHANGEABLE, PUBLIC_KEYS, Config
from fl_app.config.definitions import Section
from fl_app.config.types import shown

_INTRODUCTION = """\
# Settings

<!-- Made by `python -m thinwire.cli.settings_page` from fl_app/config/definitions.py. -->

A setting has the same key everywhere:

```sh
thinwire run my-run.toml -c seed=1 -c 'uplink=uniform(bits=8)'   # -c wins over the file
flwr run . --stream -c "seed=1 uplink='uniform(bits=8)'"
```

A file holds `key = value` lines, and may also give `nodes`. Relative paths start in the working
directory. `simulations/experiments/` has examples.

Codecs, partitions, schedules and optimizers are written `name` or `name(key=value, …)`. The text
is parsed and never evaluated. `module:name(…)` names one of your own, in a module that is installed
or lies in the working directory.

A setting that the run would ignore is refused, with what it needs. A codec or a topology that the
strategy does not use only gets a note, so that strategies are easy to swap.

These may change when a run is resumed: {changeable}.
"""


def _row(field: FieldInfo) -> str:
    default = shown(field.default)
    default_cell = f" `{default}` " if default else " "
    meaning = " ".join(str(field.description).split())
    return f"| `{field.alias}` |{default_cell}| {meaning} |"


def _section(section: type[Section]) -> str:
    title, _, prose = inspect.cleandoc(section.__doc__ or "").partition("\n\n")
    rows = ["| key | default | meaning |", "| --- | --- | --- |"]
    rows += [_row(field) for field in section.model_fields.values() if field.alias in PUBLIC_KEYS]
    return "\n\n".join(filter(None, [f"## {title.rstrip('.')}", prose, "\n".join(rows)])) + "\n"


def page() -> str:
    """Return the page as Markdown."""
    changeable = ", ".join(f"`{key}`" for key in CHANGEABLE if key in PUBLIC_KEYS)
    introduction = _INTRODUCTION.format(changeable=changeable)
    return "\n".join([introduction, *map(_section, reversed(Config.__bases__))])


def with_defaults(pyproject: str) -> str:
    """Return the text of pyproject.toml with the current defaults in its table of settings."""
    table = f"[tool.flwr.app.config]\n{tomli_w.dumps(Config().as_run_config())}"
    return re.sub(r"(?m)^\[tool\.flwr\.app\.config]\n(.+\n)*", lambda _: table, pyproject)


if __name__ == "__main__":
    Path("docs/settings.md").write_text(page(), "utf-8")
    (file := Path("pyproject.toml")).write_text(with_defaults(file.read_text("utf-8")), "utf-8")
