"""Graphs as NumPy and SciPy save them."""

import random
from functools import partial

import numpy as np
import pytest
import scipy.sparse
from graph_files import edges, lines

INDEX = np.array([[0, 1, 2, 5, 5], [1, 2, 5, 0, 1]])
PAIRS = list(zip(*INDEX.tolist(), strict=True))
MATRIX = scipy.sparse.coo_array((np.ones(5), tuple(INDEX)), shape=(7, 7))


@pytest.mark.parametrize("dtype", ["i8", ">i4", "u1", "f4"])
@pytest.mark.parametrize("array", [INDEX, INDEX.T])
def test_an_array_of_ends_loads_as_its_text_does(array, dtype, load):
    array, text = array.astype(dtype), load(lines(PAIRS))
    for write, name in [
        (partial(np.save, arr=array), "g.npy"),
        (partial(np.savez, edge_index=array, x=np.ones(6)), "g.npz"),
        (lambda path: np.savez_compressed(path, array), "g.npz"),
    ]:
        graph = load(write, name)
        assert edges(graph) == PAIRS and graph.src.equal(text.src)
    graph = load(partial(np.savez, edges=array, num_nodes=9), "g.npz")
    assert edges(graph) == PAIRS and graph.num_nodes == 9


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia"])
def test_a_sparse_matrix_runs_from_row_to_column(layout, load):
    graph = load(partial(scipy.sparse.save_npz, matrix=MATRIX.asformat(layout)), "g.npz")
    assert (sorted(edges(graph)), graph.num_nodes) == (PAIRS, 7)


def test_other_shapes(load):
    assert edges(load(partial(np.save, arr=MATRIX.toarray()), "g.npy")) == PAIRS
    assert edges(load(partial(np.save, arr=np.c_[np.ones(5), INDEX.T]), "g.npy", columns=(1, 2))) == PAIRS
    wide = partial(scipy.sparse.save_npz, matrix=MATRIX.tocsr()[:6])
    with pytest.raises(ValueError, match=r"not square \(6 x 7\). Pass bipartite=True"):
        load(wide, "g.npz")
    assert edges(graph := load(wide, "g.npz", bipartite=True)) == PAIRS and graph.num_sources == 6


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": INDEX[:, :2]}, "2 x 2 is neither.* Pass columns"),
        ({"a": INDEX[0]}, r"shape \(5,\) is no graph"),
        ({"a": INDEX / 2}, "fractions, not ids"),
        ({"adj": MATRIX}, "pickled objects.*save_npz"),
        ({"adj_indices": INDEX[0], "adj_indptr": INDEX[1]}, "holds .'adj_indices'.*save_npz"),
        ({"edge_index": INDEX, "num_nodes": 3}, "out of range"),
        ({"edge_index": INDEX, "num_nodes_list": [6, 6]}, "several OGB graphs"),
    ],
)
def test_what_is_no_graph_is_refused(arrays, message, load):
    with pytest.raises(ValueError, match=message):
        load(partial(np.savez, **arrays), "g.npz")


@pytest.mark.filterwarnings("ignore")
def test_damage_raises_nothing_but_value_error(load, tmp_path):
    np.save(tmp_path / "whole.npy", INDEX)
    scipy.sparse.save_npz(tmp_path / "whole.npz", MATRIX.tocsr())
    generator, refused = random.Random(0), 0
    for name in ["whole.npy", "whole.npz"] * 150:
        content = bytearray((tmp_path / name).read_bytes())
        content[generator.randrange(len(content))] = generator.randrange(256)
        try:
            load(bytes(content[: generator.choice([None, None, None, -9])]), name.replace("whole", "g"))
        except ValueError:
            refused += 1
    assert refused > 100
