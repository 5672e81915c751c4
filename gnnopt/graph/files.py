"""Where pickles of a loaded graph look for its class."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name != "LoadedGraph":
        raise AttributeError(name)
    return importlib.import_module("gnnopt.io.files").LoadedGraph
