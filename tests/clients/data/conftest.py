import itertools

import pytest

from clients.data import DataOptions
from clients.data.sources import locate


@pytest.fixture
def read(tmp_path):
    """Save texts or frames as a folder of CSV files, and read that with the target `y`."""

    def read(*contents, **options):
        for old in tmp_path.glob("log*.csv"):
            old.unlink()
        for number, content in zip(itertools.count(9), contents):
            text = content if isinstance(content, str) else content.to_csv(index=False)
            (tmp_path / f"log{number}.csv").write_text(text, "utf-8", newline="")
        return locate(str(tmp_path), DataOptions(**{"target": ("y",)} | options))[0]()

    return read
