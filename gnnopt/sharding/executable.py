"""The whole graph's trace, as programs over this rank's rows. All ranks choose the same one for a call."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gnnopt.capture.recorder import LOCK
from gnnopt.capture.trace import Trace
from gnnopt.compat.state import without_dispatch_modes
from gnnopt.graph.allocation import ROOMY
from gnnopt.ir import ops
from gnnopt.ir.info import info
from gnnopt.ir.limits import NO_PRODUCTS
from gnnopt.ir.program import calls, is_tensor, value
from gnnopt.ir.recipe import Source
from gnnopt.log import timed
from gnnopt.passes import optimise
from gnnopt.passes.reorder import reorder
from gnnopt.plan.programs import Programs, Run, Variant
from gnnopt.runtime.collector import without_full_collections
from gnnopt.runtime.compiler import Compiler, device_of
from gnnopt.runtime.executable import MAX_PASSED_ON, Runnable
from gnnopt.sharding.agreement import WholeInputs, compare_programs, mark_of
from gnnopt.sharding.axes import is_random
from gnnopt.sharding.exchanges import place_exchanges, wait_late
from gnnopt.sharding.front_end import Checkpointed
from gnnopt.sharding.inputs import ShardedCall
from gnnopt.sharding.localise import Split, finish, localise
from gnnopt.sharding.ranks import digest
from gnnopt.sharding.runs import spell_out_reshapes

_IN_TORCH = "That part runs in plain torch, on this rank's rows."
_UNCHECKPOINTED = "Its function is compiled with the rest, so backward may keep values on nodes that it would not have."


class _Form(NamedTuple):
    is_reordered: bool
    on_subgraphs: bool


class _Built(NamedTuple):
    conditions: list[tuple[Source, Any]]
    runnable: Runnable
    results: list[Split | None]


class Sharded(Programs):
    def __init__(self, trace: Trace, compiler: Compiler, call: ShardedCall) -> None:
        self.trace, self._compiler, self._passes = trace, compiler, compiler.options.passes
        self._doing = f"runs the program {mark_of(trace.program):016x} with the passes {self._passes}"
        tensors = [value(x) for x in trace.program.graph.nodes if is_tensor(x)]
        self._backend = compiler.backend_on(device_of(tensors))
        self._generators = {x.device for x in tensors} if any(map(is_random, trace.program.graph.nodes)) else set()
        self._whole = WholeInputs(trace.program, call)
        self._built: dict[_Form, list[_Built]] = {}
        self._results: list[Split | None] = []
        """How those of the variant that was last chosen are split."""

    def _build(self, form: _Form, call: ShardedCall) -> _Built:
        for built in self._built.setdefault(form, []):
            if all(source(call) == answer for source, answer in built.conditions):
                return built
        with LOCK, without_dispatch_modes(), without_full_collections():
            whole = self.trace.program.copy()
            whole.prune()
            if form.is_reordered:
                reorder(whole)
            spell_out_reshapes(whole)
            *nodes, output = whole.graph.nodes
            with timed("localise"):
                placement = localise(nodes, whole.fake_mode, call)
                results = finish(placement, output.args[0])
                placement.program.rewrites = whole.rewrites
                place_exchanges(placement)
            # The exchanges now have their order, and two of one shape could be mistaken for each other.
            compare_programs(placement.program, call.part.ranks)
            limits = self._backend.limits if self._backend and not form.on_subgraphs else NO_PRODUCTS
            program = optimise(placement.program, set(self._passes) - {"reorder"}, limits)
            wait_late(program)
            program.may_not_suit = whole.may_not_suit
        runnable = Runnable(program, self._backend)
        for problem in self.trace.uncompiled + runnable.refusals:
            self._compiler.fall_back(problem, _UNCHECKPOINTED if isinstance(problem, Checkpointed) else _IN_TORCH)
        self._built[form].append(built := _Built(placement.conditions, runnable, results))
        return built

    def variant(self, name: Variant, call: Any) -> Runnable:
        # Moving work to nodes assumes that some edge exists.
        may_reorder = name != "in_order" and "reorder" in self._passes and not self.trace.exact
        is_reordered = may_reorder and all(count(call) for count in self.trace.edge_counts)
        _, runnable, self._results = self._build(_Form(is_reordered, name != "usual"), call)
        return runnable

    def choose(self, call: Any) -> Variant:
        edges, part = max((count(call) for count in self.trace.edge_counts), default=0), call.part
        most = edges * max(part.lengths["edges"]) // max(part.num_edges, 1)
        is_large = "recompute" in self._passes and most * self.variant("usual", call).program.passed_on > MAX_PASSED_ON
        return "large" if is_large else "usual"

    def __call__(self, call: Any, run: Run | None = None) -> Sequence[Any]:
        self._whole.compare(call, self._doing)
        ROOMY.clear()  # The caller may hold those tensors, and edit them.
        with _own_generators(self._generators, call.part.ranks.rank):
            try:
                outputs = super().__call__(call, run)
            except ops.CheckFailed:
                lines = (info(x).where for x in self.trace.program.graph.nodes if calls(x, ops.check))
                raise RuntimeError(f"{' or '.join(dict.fromkeys(lines))}: the model's own check has failed") from None
        for output, split in zip(outputs, self._results, strict=True):
            if split:
                axis, rows = split
                call.part.results[output] = axis, rows if isinstance(rows, str) else (call.part.ranks.meetings, rows)
        return outputs


@contextlib.contextmanager
def _own_generators(devices: set[torch.device], rank: int) -> Iterator[None]:
    """Ranks that were seeded alike draw different numbers for their rows, and are alike again afterwards."""
    if not devices:
        yield
        return
    seed, gpus = (
        digest(str(int(torch.randint(2**62, (), device="cpu"))), f" {rank}"),
        [x for x in devices if x.type == "cuda"],
    )
    with torch.random.fork_rng(gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[x.index] for x in gpus)):
            generator.manual_seed(seed)
        yield
