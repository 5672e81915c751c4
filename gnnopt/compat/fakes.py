"""Tensors that have a shape and no data."""

import contextlib
import logging
import threading
from collections.abc import Iterator

import torch
from torch._subclasses import fake_tensor

FakeTensor = fake_tensor.FakeTensor
FakeTensorMode = fake_tensor.FakeTensorMode
DynamicOutputShapeException = fake_tensor.DynamicOutputShapeException
is_fake = fake_tensor.is_fake

symbolic_shape_rules = torch._C._EnablePythonDispatcher
"""Inside, operators take their Python definitions. Some of the native ones fix the sizes that they are given."""


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """A fake operator logs its traceback as it raises."""
    logger, thread = logging.getLogger(FakeTensor.__module__), threading.get_ident()
    logger.addFilter(others := lambda record: record.thread != thread)
    try:
        yield
    finally:
        logger.removeFilter(others)
