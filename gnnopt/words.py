"""Numbers as messages spell them."""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def size(count: float) -> str:
    """Of memory, from bytes."""
    unit = min(max((int(count).bit_length() - 1) // 10, 1), 4)
    return f"{count / 1024**unit:.1f} {' KMGT'[unit]}iB"
