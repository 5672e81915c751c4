"""What the model returns, as a term whose tensors and sizes are filled in on each call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gnnopt.deploy import binding
from gnnopt.deploy.arguments import Arguments
from gnnopt.deploy.binding import term_for
from gnnopt.plan.plan import Plan, Writes
from gnnopt.plan.terms import Call, Made, Slot, Term, calling

_CONSTANTS = (type(None), bool, int, float, complex, str, torch.dtype)


class _Number:
    """In place of one that depends on the arguments, since equal numbers cannot be told apart."""

    def __init__(self, slot: int) -> None:
        self.slot = slot


def result_of(
    plan: Plan, call: Call, outputs: Sequence[Any], arguments: Arguments, refusal: Callable[[str], Exception]
) -> Writes:
    """The call's effects happen too."""
    values: list[Any] = [
        _Number(slot) if slot in arguments.names and isinstance(x, int | float) else x
        for slot, x in enumerate(call.values)
    ]
    given = {id(values[slot]): slot for slot in arguments.names}
    before = {slot: dict(values[slot]) for slot in arguments.names if isinstance(values[slot], dict)}
    outputs = [x.detach() if isinstance(x, Tensor) else x for x in outputs]
    made, held = {id(x): i for i, x in enumerate(outputs)}, set(map(id, values))

    def pattern(x: Any) -> Any:
        slot = x.slot if isinstance(x, _Number) else given.get(id(x))
        if isinstance(x, _CONSTANTS):
            return x
        if id(x) in made:
            return Made(made[id(x)])
        if slot is not None and isinstance(x, Tensor | _Number):
            return Slot(slot)
        if slot in before and before[slot].keys() <= x.keys():
            changes = {key: pattern(y) for key, y in x.items() if y is not before[slot].get(key, before)}
            return calling(binding.updated, Slot(slot), term_for(changes))
        if slot is not None:
            raise refusal(f"it returns {arguments.names[slot]} itself. Return the tensors that it adds")
        if isinstance(x, Tensor) and id(x) in held:
            return Term("{0}.clone()", [x])
        if isinstance(x, Mapping):
            return {key: pattern(y) for key, y in x.items()}
        if names := isinstance(x, tuple) and getattr(x, "__match_args__", None):
            return calling(
                binding.record, type(x).__name__, term_for(dict(zip(names, map(pattern, x), strict=True))), True
            )
        if isinstance(x, tuple | list):
            return (tuple if isinstance(x, tuple) else list)(map(pattern, x))
        if hasattr(x, "__dataclass_fields__") or type(x).__name__ == "SimpleNamespace":
            names = getattr(x, "__dataclass_fields__", None) or vars(x)
            items = {name: pattern(getattr(x, name)) for name in names}
            return calling(binding.record, type(x).__name__, term_for(items), False)
        kind = "sparse tensor" if isinstance(x, Tensor) and x.layout is not torch.strided else type(x).__name__
        raise refusal(f"it returns a {kind}, and a file can return tensors, numbers, and containers of these")

    try:
        result = plan.conclude(Call(values), outputs)
    except TypeError as error:
        raise refusal("it returns or keeps a number that it computes from sizes. Make that a tensor") from error
    return Writes(range(len(outputs)), len(outputs), [], term_for(pattern(result)))
