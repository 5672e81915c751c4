"""What capture asks of each way in which people write message passing."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gnnopt.capture.interpreter.reads import Ref
from gnnopt.capture.interpreter.rebuild import Builder
from gnnopt.capture.interpreter.signals import MISSING
from gnnopt.capture.problems import Problem
from gnnopt.graph.kinds import topology_of
from gnnopt.ir.derived import Recipes
from gnnopt.ir.program import Program
from gnnopt.plan.terms import Term

if TYPE_CHECKING:
    from gnnopt.capture.tracer import Tracer


class FrontEnd:
    """There is one for each trace. `MISSING` and None pass a question on."""

    modules: tuple[str, ...] = ()
    """Of its native code that may call back into the model."""

    disguises: Mapping[type, type] = {}
    """What objects of these classes pass for, where they come from outside."""

    topology_of = staticmethod(topology_of)
    """Reads the edges of a graph from outside."""

    def __init__(self, tracer: "Tracer") -> None:
        self.tracer = tracer

    def recipes(self) -> Recipes:
        """For a new plan."""
        return Recipes()

    def shape_of(self, ref: Ref, *, is_fixed: bool) -> Ref:
        """The shape that the model sees of a tensor from outside. A parameter's and a buffer's are fixed."""
        return self.tracer.reader.read("{0}.shape", ref, path=f"the shape of {ref.path}")

    def type_of(self, x: Any) -> type | None:
        """What one of its own objects passes for."""
        return None

    def follow(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of a call."""
        return MISSING

    def follow_function(self, module: str, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of a Python function, in place of its code."""
        return MISSING

    def to_host(self, x: Any) -> Any:
        return MISSING

    def from_host(self, result: Any) -> Any:
        """What the model gets for the result of native code."""
        return result

    def roots(self) -> list[Any]:
        """Its objects that hold changes to the outside."""
        return []

    def settle(self, builder: Builder, live: list[Any]) -> None:
        """Make those changes."""

    def plan(self, builder: Builder, x: Any) -> Term | None:
        """How one of its own objects is made for real."""
        return None

    def adopt(self, x: Any, ref: Ref) -> bool:
        """Learn the real counterpart of an object, if it is one of its own."""
        return False

    def finish(self, program: Program) -> list[Problem]:
        """Give a fresh program its graph operators. Returns any message passing left without."""
        return []
