"""Each kernel beside the integer reference: in C, for each instruction set that can run here, and in Triton."""

import contextlib
import functools
import itertools
import json
import platform
import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import DEVICE, WITHOUT_INTERPRETER, output_of, start_python

from gnnopt.graph.structure import Structure
from gnnopt.kernels.cpu.toolchain import _FLAGS, HEADERS, find_toolchain
from gnnopt.quant.codes import Codes, lay_out
from gnnopt.quant.cpu import integer as cpu
from gnnopt.quant.cpu.integer import METHODS, CpuIntegers
from gnnopt.quant.integer_op import IntegerOp, run_integers
from gnnopt.quant.reference import Integers

WIDTHS = [1, 3, 10, 16, 17, 33, 64, 65, 100, 129, 256, 300]
# Bits, width and length. With every code at its greatest, these pass what each method's narrow sums can hold.
LONGEST = [(1, 65, 4200), (2, 65, 7400), (4, 3, 1500), (6, 3, 100), (7, 3, 100), (8, 3, 33_025)]
X86 = {"x86-64": "sse2", "haswell": "avx2", "alderlake": "avx_vnni"}
each_width = pytest.mark.parametrize("toolchain", ["native", "haswell", "x86-64"], indirect=True)


@pytest.fixture
def toolchain(request):
    if request.param == "native":
        return find_toolchain()
    if platform.machine() != "x86_64" or X86[request.param] not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip(f"needs a processor with {X86[request.param]}")
    return find_toolchain((f"-march={request.param}",))


def codes_of(rows, width, bits, is_full, by_rows, kept=True):
    codes = kept * (torch.full((rows, width), 2**bits - 1) if is_full else torch.randint(2**bits, (rows, width)))
    count = rows if by_rows else width
    statistics = [torch.rand(count) / 2**bits, -torch.rand(count) / 2, *[codes.sum(1).float()] * by_rows]
    return Codes(lay_out(codes, "bytes", bits), "bytes", bits, (rows, width), torch.stack(statistics))


def with_levels(x):
    """Most are 0, as in real features."""
    rows = x.shape[0]
    return x._replace(levels=(torch.randint(-8, 8, (rows,)) * (torch.rand(rows) < 0.3)).to(torch.int8))


def of_many_magnitudes(rows, width):
    """Some rows are zero, and some lie beyond the last level."""
    exponents = torch.randint(-30, 30, (rows, 1)) * (torch.rand(rows, 1) < 0.3)
    return torch.randn(rows, width) * 2.0**exponents * (torch.rand(rows, 1) < 0.9)


def moved(x, device):
    if isinstance(x, Codes):
        return Codes(*(moved(field, device) for field in x))
    return x.to(device) if isinstance(x, torch.Tensor) else x


def assert_same(integers, kind, source, rows, width, bits, output, weights=None, device="cpu", **operands):
    """With a random epilogue. The output "found" is by columns, with no ranges given. Returns the prepared weights."""
    ranges = torch.stack([torch.rand(width) * 8 / 2**bits, -torch.rand(width)]) if output == "columns" else None
    output = "columns" if output == "found" else output
    shapes = {"after": (rows,), "before": (rows,), "bias": (width,), "addend": (rows, width)}
    names = ["after"] if kind == "quantise" else shapes
    operands |= {name: torch.randn(shapes[name]) for name in names if torch.rand(()) < 0.5}
    op = IntegerOp(None, kind, width, side="dst", relu=bool(torch.rand(()) < 0.5), output=output)
    results = []
    for backend, place in ((Integers(), "cpu"), (integers, device)):
        to = functools.partial(moved, device=place)
        prepared = weights and (to(weights.statistics[[0, 1, 1, 2]]), backend.prepare(to(weights)))
        given = {name: to(x) for name, x in operands.items()}
        results.append(moved(run_integers(op, backend, prepared, to(ranges), bits, to(source), **given), "cpu"))
    expected, found = results
    same = functools.partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)
    if output == "float":
        same(found, expected)
    else:
        # What has a NaN scale stands for NaN, whatever its codes.
        same(found.statistics[0], expected.statistics[0])
        known = ~expected.statistics[0].isnan()
        same(found.statistics[:, known], expected.statistics[:, known])
        same(*((x.unsigned() if output == "rows" else x.unsigned().T)[known] for x in results))
        same(*(torch.zeros(rows, dtype=torch.int8) if x.levels is None else x.levels for x in results))
    return prepared and prepared[1]


def cases(seed, count):
    """Bits, rows, a width and an output."""
    choose = random.Random(seed).choice
    for bits, _ in itertools.product(range(1, 9), range(count)):
        yield bits, choose([0, 1, 7, 50, 300]), choose(WIDTHS), choose(["float", "rows", "columns", "found"])


def check_quantising(integers, count):
    for bits, rows, width, output in cases(0, count):
        x = torch.randn(rows, width)
        for odd in (torch.nan, torch.inf, -torch.inf, 3e38, -3e38) * (rows > 7):
            x[torch.randint(rows, ()), torch.randint(width, ())] = odd
        x[1:2], x[2:3] = 5.0, 1e-36 * x[2:3]
        assert_same(integers, "quantise", x, rows, width, bits, output)
        assert_same(integers, "quantise", of_many_magnitudes(rows, width), rows, width, bits, "found")


def check_products(integers, count):
    """Returns the methods that ran."""
    choose, used = random.Random(0).choice, set()
    longest = [(bits, 2, width, "float", length, True) for bits, width, length in LONGEST]
    for bits, rows, width, output, length, is_full in [
        *((*x, choose(WIDTHS), False) for x in cases(1, count)),
        *longest,
    ]:
        x, weights = (codes_of(n, length, bits, is_full, True) for n in (rows, width))
        used.add(assert_same(integers, "linear", x, rows, width, bits, output, weights).method)
    return used


def check_sparse_products(integers, count):
    """Blocks of rows that are all but empty, half empty and full, with an empty and a full row among the sparse."""
    choose = random.Random(3).choice
    shares = torch.tensor([0.01, 0.1, 1.0, 0.0]).repeat_interleave(48)[:-5, None]
    shares[5], shares[7] = 0, 1
    for bits, _ in itertools.product((1, 2, 4, 6, 8), range(count)):
        width, length, is_full = choose([128, 520, 700]), choose([100, 767, 1433]), choose([False, True])
        x = codes_of(len(shares), length, bits, is_full, True, torch.rand(len(shares), length) < shares)
        weights = codes_of(width, length, bits, is_full, True)
        assert_same(integers, "linear", x, len(shares), width, bits, "float", weights)


def check_sums(integers, count):
    hubs = [(bits, 2, width, "float", 3 * 2**16 // 2**bits) for bits in (1, 2, 4, 8) for width in (3, 40)]
    for bits, rows, width, output, hub in [*((*x, 0) for x in cases(2, count)), *hubs]:
        src, dst = (rows * torch.rand(2, hub or 12 * rows) ** 3).long()
        graph, x = Structure(src, dst, rows, rows), codes_of(rows, width, bits, hub > 0, False)
        for source in (x, with_levels(x)):
            assert_same(integers, "aggregate", source, rows, width, bits, output, graph=graph)


def test_threads_find_the_same_ranges():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert_same(CpuIntegers(find_toolchain()), "quantise", of_many_magnitudes(3000, 100), 3000, 100, 3, "found")
    finally:
        torch.set_num_threads(before)


@each_width
def test_quantising(toolchain):
    check_quantising(CpuIntegers(toolchain), 6)


@pytest.mark.parametrize(
    ("toolchain", "method"),
    [
        *(("native", method) for method in METHODS),
        *(("haswell", method) for method in METHODS[:3]),
        *(("x86-64", method) for method in METHODS[:2]),
        ("alderlake", "dot"),
    ],
    indirect=["toolchain"],
)
def test_products(toolchain, method):
    integers = CpuIntegers(toolchain, (method,))
    if integers.prepare(codes_of(256, 256, 1, False, True)).method != method:
        pytest.skip(f"these instructions have no {method}")
    assert method in check_products(integers, 4)
    check_sparse_products(integers, 3)


@each_width
def test_sums(toolchain):
    check_sums(CpuIntegers(toolchain), 12)


def test_neon_under_emulation(monkeypatch, tmp_path):
    compiler, emulator = "aarch64-linux-gnu-gcc", "qemu-aarch64"
    if not shutil.which(compiler) or not shutil.which(emulator):
        pytest.skip(f"needs {compiler} and {emulator}")
    flags = [*_FLAGS, "-pthread", "-march=armv8.2-a+dotprod", f"-I{HEADERS}", "-static"]
    source = cpu.source() + Path(__file__).with_name("emulated.c").read_text()
    subprocess.run([compiler, *flags, "-x", "c", "-", "-o", tmp_path / "calls"], input=source, text=True, check=True)
    with emulating([emulator, tmp_path / "calls"], monkeypatch):
        check_quantising(CpuIntegers(find_toolchain()), 3)
        check_sums(CpuIntegers(find_toolchain()), 4)
        for method in METHODS[:4]:
            assert method in check_products(CpuIntegers(find_toolchain(), (method,)), 2)
            check_sparse_products(CpuIntegers(find_toolchain(), (method,)), 1)


@contextlib.contextmanager
def emulating(command, monkeypatch):
    """Sends the library's calls to a process that runs emulated.c."""
    functions = ["plan_product", "arrange_weights", "quantise", "linear", "aggregate", "quantise_by_columns"]
    launch, held = cpu._launch, []

    def launching(function, epilogue, threads, rest, *args):
        tensors = {id(x): x for x in (*epilogue, *rest) if torch.is_tensor(x)}
        held.extend(tensors.values())
        launch(function, epilogue, threads, rest, *args)

    def call(function, *args):
        arrays = [np.asarray(x) for x in (*args, *held) if not isinstance(x, int)]
        words = [x if isinstance(x, int) else np.asarray(x).ctypes.data for x in args]
        arrays.insert(0, np.int64(words + [0] * 3))
        head = [(functions.index(function.__name__), len(arrays)), *((x.ctypes.data, x.nbytes) for x in arrays)]
        process.stdin.write(np.int64(head).tobytes() + b"".join(x.tobytes() for x in arrays))
        process.stdin.flush()
        for x in arrays:
            x[...] = np.frombuffer(process.stdout.read(x.nbytes), x.dtype).reshape(x.shape)
        held.clear()

    monkeypatch.setattr(cpu, "_launch", launching)
    monkeypatch.setattr(cpu, "call", call)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield


@pytest.mark.parametrize(
    ("bits", "rows", "length", "width", "output"),
    [
        (1, 9, 37, 20, "columns"),
        (1, 9, 131, 5, "rows"),
        (3, 9, 37, 20, "found"),
        (2, 9, 37, 70, "rows"),
        (2, 8, 70, 70, "columns"),
        (2, 3, 20, 5, "float"),
        (8, 7, 70, 20, "rows"),
        (8, 35, 37, 20, "columns"),
        (8, 3, 20, 5, "float"),
    ],
)
def test_triton_with_rows_wider_than_a_block_and_several_tiles(bits, rows, length, width, output):
    from gnnopt.quant.triton.integer import TritonIntegers

    same = functools.partial(assert_same, TritonIntegers(), width=width, bits=bits, output=output, device=DEVICE)
    same("quantise", torch.randn(35, width), 35)
    same("linear", codes_of(rows, length, bits, False, True), rows, weights=codes_of(width, length, bits, False, True))
    # Tiles are 8 by 128, and each takes the interpreter a product for each bit.
    nodes, rows = (135, rows) if bits < 8 else (45, 8)
    graph = Structure(torch.randint(nodes, (60,)), torch.randint(rows, (60,)), nodes, rows)
    same("aggregate", codes_of(nodes, width, bits, False, False), rows, graph=graph)


@pytest.mark.parametrize(("bits", "rows", "width"), [(1, 1, 1), (2, 300, 20), (5, 70, 130), (8, 300, 3)])
def test_triton_finds_ranges_and_sums_each_level(bits, rows, width):
    from gnnopt.quant.triton.integer import TritonIntegers

    same = functools.partial(assert_same, TritonIntegers(), width=width, bits=bits, device=DEVICE)
    same("quantise", x := of_many_magnitudes(rows, width), rows, output="found")
    x[rows // 2, 0], x[rows // 3, width // 2] = torch.nan, -torch.inf
    same("quantise", x, rows, output="found")
    graph = Structure(torch.randint(rows, (40,)), torch.randint(7, (40,)), rows, 7)
    x = codes_of(rows, width, bits, False, False)
    x = x._replace(levels=torch.tensor([0, 0, -8, 7], dtype=torch.int8)[torch.randint(4, (rows,))])
    same("aggregate", x, 7, output="float", graph=graph)


@pytest.mark.parametrize("capability", [90, pytest.param(80, marks=pytest.mark.slow)])
def test_machine_code_holds_the_one_bit_and_the_byte_instruction(capability):
    source = """
        import json, re, torch, gnnopt
        from machine_code import compiling
        from gnnopt.kernels.triton import bit_mma
        from gnnopt.quant.codes import pack
        from gnnopt.quant.integer_op import IntegerOp, Stages
        from gnnopt.quant.triton.integer import TritonIntegers
        bit_mma.run_checked = lambda key, device, run: run(True)
        graph, ones, ranges = gnnopt.Graph([0], [1], 30)._structure, torch.ones(30), torch.ones(2, 64)
        with compiling(CAPABILITY) as binaries:
            for bits in (2, 8):
                run = Stages(TritonIntegers(), bits, [(pack(torch.ones(64, 100), bits), 100, ranges)], []).run
                x = run(IntegerOp(None, "quantise", 100, output="rows"), torch.randn(30, 100), after=ones)
                x = run(IntegerOp(None, "linear", 64, 0, output="columns", ranges=0), x)
                run(IntegerOp(None, "aggregate", 64, side="dst"), x, graph=graph, before=ones, bias=ranges[0])

        def lanes(x):
            names = set(re.findall(r"elementwise_inline_asm.*-> tensor<\\w+, (#\\w+)>", x.ttgir))
            layout = r" = #ttg.blocked<{(sizePerThread = \\S+ threadsPerWarp = \\S+),"
            return [re.search(name + layout, x.ttgir)[1] for name in names]

        print(json.dumps([(x.name, x.spilled_bytes, "BMMA" in x.sass, "IMMA" in x.sass, lanes(x)) for x in binaries]))
    """
    kinds = {
        **{x: [0, False, False, []] for x in ("count_exponents", "find_extremes", "choose_ranges", "mask_levels")},
        "quantise": [0, False, False, []],
        "byte_product": [0, False, True, []],
        "plane_product": [0, True, False, ["sizePerThread = [1], threadsPerWarp = [32]"]],
    }
    binaries = json.loads(
        output_of(start_python(source.replace("CAPABILITY", str(capability)), env=WITHOUT_INTERPRETER))
    )
    assert [kinds[name] for name, *_ in binaries] == [facts for _, *facts in binaries]
    assert {name for name, *_ in binaries} == kinds.keys()
