"""Breadth-first search on the CPU, beside SciPy, GAP, DGL and PyG: python benchmarks/traversal.py DATA_DIR

DATA_DIR holds the graphs named below, as .npz. The method is in docs/traversal.md.
"""

import argparse
import ctypes
import math
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.csgraph import breadth_first_order, dijkstra
from torch_geometric.utils import k_hop_subgraph

import gnnopt
from gnnopt.kernels.cpu.cache import call
from gnnopt.ops import bfs, k_hop
from gnnopt.profiling.measure import median_seconds
from gnnopt.traversal.cpu.search import LOAD_PER_WORKER
from gnnopt.traversal.search import traced
from gnnopt.traversal.slices import slices_of
from gnnopt.traversal.workers import PATIENCE, Level, Policy

GRAPHS = ["tolokers", "github", "slashdot", "cnr2000", "copter2", "road_fla"]


def race(sources: list[int], *searches: Callable[[int], Any]) -> list[float]:
    """Milliseconds for one source, on average."""
    steps = [lambda search=search: [search(source) and None for source in sources] for search in searches]
    for step in steps:
        step()
    return [1000 * seconds / len(sources) for seconds in median_seconds(steps, 5)]


def once(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def heading(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|")


def matrix_of(graph: gnnopt.Graph) -> Any:
    ends = graph.src.int().numpy(), graph.dst.int().numpy()
    return scipy.sparse.csr_array((np.ones(graph.num_edges), ends), shape=(graph.num_nodes,) * 2)


def sources_of(graph: gnnopt.Graph, count: int) -> list[int]:
    """Random nodes that have an out-edge."""
    return np.random.default_rng(0).choice(graph.src.unique().numpy(), count, replace=False).tolist()


def build_gap(checkout: Path) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-std=c++11", "-O3", "-fopenmp", "-shared", "-fPIC", "-fno-semantic-interposition"]
        source, library = Path(__file__).with_name("gap.cc"), f"{folder}/gap.so"
        subprocess.run(["c++", *flags, f"-I{checkout / 'src'}", source, "-o", library], check=True)
        return ctypes.CDLL(library)


class GapSearch:
    """The lists are as the suite's builder leaves them: sorted, without loops or repeats."""

    def __init__(self, library: ctypes.CDLL, matrix: Any) -> None:
        outs = (scipy.sparse.triu(matrix, 1) + scipy.sparse.tril(matrix, -1)).tocsr().sorted_indices()
        ins = outs.T.tocsr() if (outs != outs.T).nnz else outs
        self._lists = [ids.astype(np.int32, copy=False) for x in (outs, ins) for ids in (x.indptr, x.indices)]
        library.graph_of.restype = ctypes.c_int64
        self._search, self._graph = library.search, call(library.graph_of, matrix.shape[0], *self._lists)

    def __call__(self, source: int, parents: Any = 0) -> None:
        call(self._search, self._graph, source, parents)


def single(options: argparse.Namespace) -> None:
    heading("One source", "SciPy, ms", "GAP, ms", "gnnopt, ms", "Over SciPy", "Over GAP", "slices, ms", "Building, ms")
    bfs(gnnopt.Graph([0], [1], 2), 0)
    library = options.gap and build_gap(options.gap)
    for name in options.graphs:
        graph = gnnopt.load_graph(options.data / f"{name}.npz")
        matrix, sources = matrix_of(graph), sources_of(graph, 8)
        building = once(lambda g=graph: bfs(g, 0, max_hops=0)), once(lambda g=graph: slices_of(g._structure))  # type: ignore[misc]
        expected = np.nan_to_num(dijkstra(matrix, indices=sources, unweighted=True), posinf=-1)
        for method in ("auto", "slices"):
            assert all(np.array_equal(bfs(graph, x, method=method), y) for x, y in zip(sources, expected, strict=True))
        searches: list[Any] = [lambda x, m=matrix: len(breadth_first_order(m, x))]
        searches += [lambda x, g=graph, m=method: len(bfs(g, x, method=m)) for method in ("auto", "slices")]
        if library:
            searches.append(GapSearch(library, matrix))
            searches[-1](sources[0], parents := np.empty(graph.num_nodes, np.int32))
            assert np.array_equal(parents >= 0, expected[0] >= 0)
        theirs, ours, sliced, gap = (*race(sources, *searches), math.nan)[:4]
        cells = f"{theirs:.2f} | {gap:.2f} | {ours:.2f} | {theirs / ours:.1f}x | {gap / ours:.1f}x | {sliced:.2f}"
        print(f"| {name} | {cells.replace('nanx', '-').replace('nan', '-')} | {building[0]:.0f}, {building[1]:.0f} |")


def many(options: argparse.Namespace) -> None:
    heading("512 sources", "SciPy, ms", "gnnopt, ms", "Over SciPy")
    for name in ("tolokers", "github", "slashdot"):
        graph = gnnopt.load_graph(options.data / f"{name}.npz")
        matrix, sources = matrix_of(graph), sources_of(graph, 512)
        expected = np.nan_to_num(dijkstra(matrix, indices=sources[::64], unweighted=True), posinf=-1)
        assert np.array_equal(bfs(graph, sources)[::64], expected)
        searches: list[Any] = [
            lambda _, m=matrix, s=sources: [len(breadth_first_order(m, x)) for x in s],
            lambda _, g=graph, s=sources: len(bfs(g, s)),
        ]
        theirs, ours = race([0], *searches)
        print(f"| {name} | {theirs:.0f} | {ours:.1f} | {theirs / ours:.1f}x |")


def neighbourhoods(options: argparse.Namespace) -> None:
    heading("Two hops of a node", "DGL, ms", "PyG, ms", "k_hop, ms", "Over the faster")
    dgl = gnnopt.import_dgl()
    for name in options.graphs:
        graph = gnnopt.load_graph(options.data / f"{name}.npz")
        theirs, index = (
            dgl.graph((graph.src, graph.dst), num_nodes=graph.num_nodes),
            torch.stack([graph.src, graph.dst]),
        )
        searches: list[Any] = [
            lambda x, g=theirs: dgl.khop_in_subgraph(g, x, 2)[0].num_edges(),
            lambda x, i=index, n=graph.num_nodes: k_hop_subgraph(x, 2, i, True, n)[1].shape[1],
            lambda x, g=graph: k_hop(g, x, 2).graph.num_edges,
        ]
        assert all(len({search(x) for search in searches}) == 1 for x in sources_of(graph, 8))
        times = race(sources_of(graph, 8), *searches)
        print(f"| {name} | {' | '.join(f'{x:.2f}' for x in times)} | {min(times[:2]) / times[2]:.1f}x |")


def simulate(levels: list[Level], policy: Policy) -> tuple[float, float]:
    """Seconds and device-seconds on several GPUs, under assumed costs. An answer takes effect a level late."""
    edges_per_second, level_seconds, peer_seconds, callback_seconds = 2e10, 3e-6, 4e-6, 4.83e-6
    answer, low, seconds, held = policy.answer(0), 0, 0.0, 0.0
    for level in levels:
        workers, low = answer.workers, low + 1 if level.load < answer.shrink_below else 0
        spent = level_seconds + peer_seconds * (workers > 1) + level.load / edges_per_second / workers
        if level.load > answer.grow_above or low >= PATIENCE:
            answer, low, spent = policy.answer(level.load), 0, spent + callback_seconds
        seconds, held = seconds + spent, held + spent * workers
    return seconds, held


def elastic(options: argparse.Namespace) -> None:
    real, simulated = np.zeros((2, 2, 2))
    for name in ("road_fla", "cnr2000", "github"):
        graph = gnnopt.load_graph(options.data / f"{name}.npz")
        for source in sources_of(graph, 6):
            runs: list[list[tuple[float, float]]] = [[], []]
            for turn in range(2 * 9):
                levels = traced(graph, source, policy=Policy(torch.get_num_threads(), LOAD_PER_WORKER, turn % 2 == 1))[
                    1
                ]
                runs[turn % 2].append(
                    (sum(x.seconds or 0 for x in levels), sum((x.seconds or 0) * x.workers for x in levels))
                )
            real += [[statistics.median(column) for column in zip(*run, strict=True)] for run in runs]
            simulated += [simulate(levels, Policy(4, 100_000, is_elastic)) for is_elastic in (False, True)]
    heading("Elastic against a fixed team", "Time", "Worker-seconds")
    for label, (fixed, flexible) in {"threads": real, "four GPUs, simulated": simulated}.items():
        print(f"| {label} | {' | '.join(f'{x:+.0%}' for x in flexible / fixed - 1)} |")


PARTS = {"single": single, "many": many, "k_hop": neighbourhoods, "elastic": elastic}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA_DIR")
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=list(PARTS))
    parser.add_argument("--graphs", nargs="+", default=GRAPHS, help="For the parts single and k_hop.")
    parser.add_argument("--gap", type=Path, metavar="DIR", help="A checkout of github.com/sbeamer/gapbs.")
    options = parser.parse_args()
    for part in options.parts:
        PARTS[part](options)


if __name__ == "__main__":
    main()
