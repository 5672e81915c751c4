"""torch's sparse matrices."""

import copy
import warnings

import pytest
import torch
from helpers import (
    DEVICE,
    Plain,
    assert_close,
    assert_falls_back,
    assert_matches,
    randn,
    results,
)

import gnnopt

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

FORMS = {
    "uncoalesced": lambda a: a,
    "coo": lambda a: a.coalesce(),
    "csr": lambda a: a.to_sparse_csr(),
    "csc": lambda a: a.to_sparse_csc(),
}
ALL, COO = tuple(FORMS), ("uncoalesced", "coo")


def entries(rows=12, columns=9, count=50):
    """With repeats, and an empty last row."""
    return torch.stack([torch.randint(rows - 1, (count,)), torch.randint(columns, (count,))]), randn(count)


def matrix(form, rows=12, columns=9, count=50):
    index, values = entries(rows, columns, count)
    return FORMS[form](torch.sparse_coo_tensor(index, values.detach(), (rows, columns)))


def sampled(a, x):
    return torch.sparse.sampled_addmm(a, a @ x, x.T, beta=0.5, alpha=2)


USES = {
    "@": (lambda a, x: a @ x, ALL),
    "mm": (lambda a, x: torch.mm(a, x) + a.mm(x) + torch.spmm(a, x) + torch.matmul(a, x), ALL),
    "sparse.mm": (torch.sparse.mm, ALL),
    **{r: (lambda a, x, r=r: torch.sparse.mm(a, x, r), ("csr",)) for r in ("sum", "mean", "amax", "amin")},
    "tied maxima": (lambda a, x: torch.sparse.mm(a, x - x.detach(), reduce="max"), ("csr",)),
    "addmm": (lambda a, x: torch.addmm(x[0], a, x, beta=0.5, alpha=2), ALL),
    "sparse.addmm": (lambda a, x: torch.sparse.addmm(a @ x, a, x, alpha=-3), ALL),
    "a vector": (lambda a, x: a @ x[:, 0] + torch.mv(a, x[:, 1]), ALL),
    "transposed": (lambda a, x: a.t() @ (a @ x) + a.transpose(0, 1) @ (a @ x).tanh(), ALL),
    "on the right": (lambda a, x: (a @ x).T @ a, ALL),
    "scaled": (lambda a, x: (2 * a * 0.25).float().double() @ x, ALL),
    "scaled by row": (lambda a, x: (a * torch.arange(a.shape[0])[:, None] / 3) @ x, ("coo",)),
    "softmax": (lambda a, x: torch.sparse.softmax(a, 1) @ x + torch.sparse.log_softmax(a, 0) @ x, COO),
    "sampled": (lambda a, x: sampled(a, x) @ x, ("csr",)),
    "converted": (lambda a, x: sum(b @ x for b in (a.to_sparse_csr(), a.to_sparse_csc(), a.to_sparse())), ALL),
}


def dense(x):
    return x.to_dense() if isinstance(x, torch.Tensor) else x


def assert_same(model, *args, compiled=None):
    """A gradient may be sparse."""
    compiled = compiled or gnnopt.compile(model, strict=True)
    ours, theirs = results(compiled, args), results(model, args)
    assert [getattr(x, "layout", None) for x in ours] == [getattr(x, "layout", None) for x in theirs]
    assert_close(map(dense, ours), map(dense, theirs))


@pytest.mark.parametrize(("name", "form"), [(name, form) for name, (_, forms) in USES.items() for form in forms])
def test_uses(name, form, work):
    model = Plain(lambda self, a, x: USES[name][0](a, x))
    compiled = assert_matches(model, matrix(form), randn(9, 5), backend="reference")
    assert_matches(model, matrix(form, 20, 14, 70), randn(14, 5), compiled=compiled)
    assert work.count("capture") == 1


@pytest.mark.parametrize("form", FORMS)
def test_against_dense_float64_in_kernels(form):
    a, x = matrix(form), randn(9, 5)
    model = Plain(lambda self, a, x: (a @ x).relu())
    assert_close(results(gnnopt.compile(model, strict=True), (a, x)), results(model, (a.to_dense(), x)))
    assert gnnopt.explain(model, a, x).kernels


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_attention_against_dense_float64(backend):
    def exact(self, a, x):
        scores = 2 * (a @ x) @ x.T + a / 2
        return scores.masked_fill(a == 0, -torch.inf)[:-1].softmax(1) @ x

    model = Plain(lambda self, a, x: (torch.sparse.softmax(sampled(a, x).to_sparse_coo(), -1) @ x)[:-1])
    a, x, device = matrix("csr"), randn(9, 5), DEVICE if backend == "triton" else "cpu"
    ours = results(gnnopt.compile(model, backend=backend, strict=True), (a.to(device), x.to(device)))
    assert_close([y.cpu() for y in ours], results(Plain(exact), (a.to_dense(), x)))


@pytest.mark.parametrize("form", ["uncoalesced", "coo", "csr"])
def test_a_learnt_matrix_gets_a_sparse_gradient(form):
    model = Plain(lambda self, x: torch.sparse.mm(self.a, x).tanh())
    model.a = torch.nn.Parameter(matrix(form))
    assert_same(model, randn(9, 5))


def test_a_dense_gradient_is_left_to_torch_aloud():
    model = Plain(lambda self, a, x: a @ x)
    assert "torch.sparse.mm" in assert_falls_back(
        model, matrix("coo").requires_grad_(), randn(9, 5), match="dense gradient"
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("inside", [True, False])
def test_values_get_their_gradient(form, inside):
    (index, values), x = entries(), randn(9, 5)

    def build(index, values):
        return FORMS[form](torch.sparse_coo_tensor(index, values.exp(), (12, 9)))

    def product(self, a, x):
        return a @ x

    model = Plain(lambda self, index, values, x: build(index, values) @ x) if inside else Plain(product)
    compiled = gnnopt.compile(model, strict=True)
    ours = compiled(index, values, x) if inside else compiled(build(index, values), x)
    exact = values.new_zeros(12, 9).index_put(tuple(index), values.exp(), accumulate=True) @ x
    assert_close(*([y, *torch.autograd.grad(y.square().sum(), (values, x))] for y in (ours, exact)))


def test_built_from_offsets_and_without_a_size():
    def forward(self, offsets, columns, values, index, x):
        a = torch.sparse_csr_tensor(offsets, columns, values, size=(len(offsets) - 1, len(x)))
        return a @ x, torch.sparse_coo_tensor(index, values) @ x

    a = matrix("csr")
    values = a.values().clone().requires_grad_()
    assert_matches(Plain(forward), a.crow_indices(), a.col_indices(), values, a.to_sparse().indices(), randn(9, 5))


def test_attributes_and_buffers_are_read_on_every_call(work):
    model, x = Plain(lambda self, x: self.a @ x + self.b @ x, a=matrix("csr")), randn(9, 5)
    model.register_buffer("b", matrix("coo"))
    compiled = assert_matches(model, x)
    model.a, model.b = matrix("csr", count=30), matrix("coo", count=20)
    assert_matches(model, x, compiled=compiled)
    model.a.values().mul_(2)
    model.b.indices()[1, 0] = 0
    assert_matches(model, x, compiled=compiled)
    assert work.count("capture") == 1


@pytest.mark.parametrize("form", FORMS)
def test_a_matrix_that_leaves_or_meets_another_function_is_real(form):
    def forward(self, a, x):
        self.kept = b = (a * 2).t()
        return b @ (a @ x), b.to_dense(), a

    model, a, x = Plain(forward), matrix(form), randn(9, 5)
    twin = copy.deepcopy(model)
    ours, theirs = gnnopt.compile(model, strict=True)(a, x), twin(a, x)
    assert ours[2] is a and model.kept.layout == twin.kept.layout
    assert_close([*ours[:2], model.kept.to_dense()], [*theirs[:2], twin.kept.to_dense()])


def test_a_returned_matrix_has_its_gradient():
    def forward(self, index, values, x):
        a = torch.sparse_coo_tensor(index, values, (12, 9)).coalesce()
        return torch.sparse.mm(a, x), a

    model, args = Plain(forward), (*entries(), randn(9, 5))
    pairs = gnnopt.compile(model, strict=True)(*args), model(*args)
    assert_close(*([torch.autograd.grad(y.sum(), a)[0].to_dense()] for y, a in pairs))


@pytest.mark.parametrize(("rows", "columns", "count"), [(2, 1, 0), (2, 1, 1), (5, 4, 0), (5, 4, 1)])
@pytest.mark.parametrize("form", FORMS)
def test_few_entries(form, rows, columns, count):
    model = Plain(lambda self, a, x: a @ x)
    compiled = assert_matches(model, matrix(form), randn(9, 5))
    assert_matches(model, matrix(form, rows, columns, count), randn(columns, 5), compiled=compiled)


def malformed():
    ones, ids = torch.ones(3, dtype=torch.float64), torch.tensor
    return {
        "column index 9 is out": torch.sparse_coo_tensor(ids([[0, 1, 2], [0, 9, 1]]), ones, (3, 4)),
        "row index -1 is out": torch.sparse_coo_tensor(ids([[0, -1, 2], [0, 1, 1]]), ones, (3, 4)),
        "column index 4 is out": torch.sparse_csr_tensor(ids([0, 1, 2, 3]), ids([0, 4, 1]), ones, (3, 4)),
        "offsets must rise from 0 to 3": torch.sparse_csr_tensor(ids([0, 2, 1, 3]), ids([0, 1, 1]), ones, (3, 4)),
        r"they are \[0 1 2 7\]": torch.sparse_csr_tensor(ids([0, 1, 2, 7]), ids([0, 1, 1]), ones, (3, 4)),
    }


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("case", range(5))
def test_a_malformed_matrix_is_named(case, is_first):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        text, a = list(malformed().items())[case]
    compiled = gnnopt.compile(Plain(lambda self, a, x: a @ x))
    if not is_first:
        compiled(matrix("uncoalesced" if a.is_sparse else "csr"), randn(9, 5))
    with pytest.raises(ValueError, match=f"a sparse matrix's .*{text}"):
        compiled(a, randn(4, 5))


def test_a_product_that_does_not_fit_gives_torchs_error():
    with pytest.raises(RuntimeError, match="Expected dim 0 size 9"):
        gnnopt.compile(Plain(lambda self, a, x: a @ x))(matrix("coo"), randn(8, 5))
