"""Records `einsum` and `tensordot` whole. torch's own would merge the axis of rows with others."""

import string
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from gnnopt.capture.recorder import Recorder
from gnnopt.compat.symbols import example_of
from gnnopt.ir import ops


def einsum(recorder: Recorder, equation: Any, *operands: Any) -> Tensor:
    tensors = list(operands[0] if len(operands) == 1 and not isinstance(operands[0], Tensor) else operands)
    spelt = _spelt_out(equation, tensors) if isinstance(equation, str) and len(tensors) > 1 else None
    if spelt is None or not all(x.is_floating_point() for x in tensors):
        return torch.einsum(equation, *operands)
    names, wanted = spelt
    sizes: dict[str, list[Any]] = {}
    for name, size in zip("".join(names), (size for x in tensors for size in x.shape), strict=True):
        sizes.setdefault(name, []).extend([] if type(size) is int and size == 1 else [size])
    if any(size != known[0] for known in sizes.values() for size in known):
        return torch.einsum(equation, *operands)
    with recorder.for_real():
        axes = _memory_order(equation, [recorder.fake(x) for x in tensors])
    for i, x in enumerate(tensors):
        # An axis that is broadcast is left out.
        if broadcast := [
            j for j, name in enumerate(names[i]) if sizes[name] and type(x.shape[j]) is int and x.shape[j] == 1
        ]:
            tensors[i], names[i] = (
                x.squeeze(broadcast),
                "".join(y for j, y in enumerate(names[i]) if j not in broadcast),
            )
    result = recorder.call_product(ops.contract, f"{','.join(names)}->{wanted}", *tensors)
    if axes == sorted(axes):
        return result
    with recorder.paused():
        laid_out = result.permute(axes).contiguous().permute([axes.index(i) for i in range(len(axes))])
        recorder.bind(laid_out, recorder.node(result))
    return laid_out


def _memory_order(equation: str, fakes: list[Tensor]) -> list[int]:
    """The axes of eager's result, the outermost first. That decides its views, and where dropout's draws fall."""
    examples = (
        torch.empty_strided([*map(example_of, x.shape)], [*map(example_of, x.stride())], device="meta") for x in fakes
    )
    result = torch.einsum(equation, *examples)
    axes = range(result.dim())
    return list(axes) if result.is_contiguous() else sorted(axes, key=lambda axis: -result.stride()[axis])


def _spelt_out(equation: str, tensors: list[Tensor]) -> tuple[list[str], str] | None:
    """A letter for every axis. None for a diagonal, and for an equation that torch will refuse."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != len(tensors):
        return None
    hidden = [x.dim() - len(term) + 3 if "..." in term else 0 for x, term in zip(tensors, terms, strict=True)]
    spare = "".join(x for x in string.ascii_letters if x not in equation)[: max(hidden)]
    names = [term.replace("...", spare[len(spare) - n :]) for term, n in zip(terms, hidden, strict=True)]
    counts = Counter("".join(names))
    once = "".join(sorted(x for x, n in counts.items() if n == 1 and x not in spare))
    wanted = wanted.replace("...", spare) if arrow else spare + once
    ranks = [x.dim() for x in tensors] + [len(wanted)]
    fits = all(len(set(x)) == len(x) == rank for x, rank in zip([*names, wanted], ranks, strict=True))
    return (names, wanted) if fits and set(wanted) <= set(counts) <= set(string.ascii_letters) else None


def tensordot(recorder: Recorder, a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    if isinstance(dims, Tensor):
        return torch.tensordot(a, b, dims)
    first, second = (range(a.dim() - dims, a.dim()), range(dims)) if isinstance(dims, int) else dims
    left, right = list(string.ascii_lowercase[: a.dim()]), list(string.ascii_uppercase[: b.dim()])
    for i, j in zip(first, second, strict=True):
        right[j] = left[i]
    wanted = [x for x in left + right if (x in left) != (x in right)]
    return einsum(recorder, f"{''.join(left)},{''.join(right)}->{''.join(wanted)}", a, b)
