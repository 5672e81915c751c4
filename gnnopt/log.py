"""gnnopt logs under the name "gnnopt": captures at INFO, and stages and caches at DEBUG."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("gnnopt")


@contextmanager
def timed(stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    logger.debug("%s took %.1f ms", stage, 1000 * (time.perf_counter() - start))
