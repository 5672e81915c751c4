import pytest

from gnnopt import load_graph


@pytest.fixture
def load(tmp_path):
    """Takes a file's text, its bytes, or a function that writes it to a path."""

    def write_and_load(content, name="g.csv", **options):
        if callable(content):
            content(tmp_path / name)
        else:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_graph(tmp_path / name, **options)

    return write_and_load
