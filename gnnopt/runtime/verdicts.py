"""Remembers that a function was left to Python, so that the script's next run need not find that out again.

Python is always right, so a verdict needs no guards. One that outlived its cause would only be slow, and so it holds
for one command line, and only while the script and the files of the model's classes stay as they are.
"""

import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import Any

from torch import nn

from gnnopt import disk
from gnnopt.capture.problems import Problem

Loss = tuple[Problem, str]
"""A warning's cause and consequence."""


def keep(key: str, function: Any, problem: Problem, losses: list[Loss]) -> None:
    if not (script := getattr(sys.modules.get("__main__"), "__file__", None)):
        return  # A notebook's cells change with no trace.
    owner = getattr(function, "__self__", None)
    kinds = {kind for x in (owner.modules() if isinstance(owner, nn.Module) else ()) for kind in type(x).__mro__}
    files = {getattr(sys.modules.get(x.__module__), "__file__", None) for x in (*kinds, function)}
    files |= {script, *(x.where.rpartition(":")[0] for x in (problem, *(x for x, _ in losses)))}
    stamps = {file: _stamp(file) for file in files if file}
    warnings = [[*dataclasses.astuple(x), consequence] for x, consequence in losses]
    disk.write(_path(key), json.dumps([stamps, dataclasses.astuple(problem), warnings]).encode())


def find(key: str) -> tuple[Problem, list[Loss]] | None:
    """Why, and the warnings that it drew."""
    stamps, problem, warnings = json.loads(disk.read(_path(key)) or "[{}, null, []]")
    if not problem or any(_stamp(file) != stamp for file, stamp in stamps.items()):
        return None
    return Problem(*problem), [(Problem(*fields), consequence) for *fields, consequence in warnings]


def _stamp(file: str) -> list[int] | None:
    return [(found := os.stat(file)).st_mtime_ns, found.st_size] if os.path.isfile(file) else None


def _path(key: str) -> Path:
    return disk.cache_directory() / f"{disk.key_for(repr([key, sys.argv]).encode())}{disk.PLAN}"
