"""How a fault of gnnopt's own is reported, so that nobody looks for it in their model."""

from gnnopt.log import logger

FAULT = "this is a fault in gnnopt, not in the model"


def fault(cause: BaseException | str) -> str:
    if isinstance(cause, BaseException):
        logger.info("a fault in gnnopt", exc_info=cause)
        cause = f"{type(cause).__name__}: {str(cause).partition(chr(10))[0]}"
    return cause if is_fault(cause) else f"{FAULT} ({cause})"


def is_fault(reason: str) -> bool:
    return reason.startswith(FAULT)
