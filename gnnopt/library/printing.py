"""A library's own C: its header, the functions that the header declares, and the machine with its tables.

Names from the file become identifiers of letters and digits, and any other text a string of escapes.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from gnnopt.library.arguments import Array
from gnnopt.library.program import Program
from gnnopt.native.assembly import assemble, machine_source, needed
from gnnopt.native.steps import CODES, FAILURES, TORCH, Symbol

TYPES = {
    torch.bool: "uint8_t",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
    torch.float32: "float",
    torch.float64: "double",
}
WEIGHTS = "weights.bin"
_MEANINGS = (
    "a size, a width or a pointer is wrong",
    "an id is out of range",
    "memory could not be allocated",
    "the model's own check fails, or the processor lacks the library's instructions",
)
_RESERVED = re.compile(
    r"\d.*|auto|bool|break|case|char|class|const|continue|default|delete|do|double|else|enum|errno|extern|false|float|for|"
    r"goto|if|inline|int|linux|long|namespace|new|operator|private|public|register|restrict|return|short|signed|sizeof|"
    r"static|struct|switch|template|this|true|typedef|union|unix|unsigned|virtual|void|volatile|while|.*_t|[A-Z0-9_]{3,}|"
)


def text(name: str) -> str:
    return (Path(__file__).parent / name).read_text()


def quoted(words: str) -> str:
    return (
        '"'
        + "".join(chr(x) if re.match(r"[\w .,:=<>()\[\]`'+-]", chr(x), re.A) else f"\\{x:03o}" for x in words.encode())
        + '"'
    )


def symbol_name(library: str, name: str) -> str:
    return f"gnnopt_{re.sub(r'[^a-z0-9]', '_', library)}_{name}"


class Fields:
    """Of the struct that holds some arrays."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self.arrays, self._taken = arrays, set[str]()
        self.names = [self._fresh(x.name) for x in arrays]
        self.sizes = [[*self._sizes(name, x)] for name, x in zip(self.names, arrays, strict=True)]
        """Each a field's name or a number."""

    def _fresh(self, name: str) -> str:
        name = f"v_{name}" if _RESERVED.fullmatch(name) else name
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def _sizes(self, name: str, x: Array) -> Iterator[str | int]:
        for axis, size in enumerate(x.shape):
            word = "count" if x.shape.count(None) == 1 else f"size{axis}"
            yield self._fresh(f"{name}_{word}") if size is None else size

    def declarations(self, const: str) -> str:
        lines = []
        for x, name, sizes in zip(self.arrays, self.names, self.sizes, strict=True):
            about = " ".join(
                filter(
                    None,
                    [f"[{', '.join(map(str, sizes))}]" * bool(sizes), re.sub(r"[^\w ,.()']", "?", x.note, flags=re.A)],
                )
            )
            lines.append(
                f"{const * bool(sizes)}{TYPES[x.value.dtype]} {'*' * bool(sizes)}{name};"
                + f" /* {about} */" * bool(about)
            )
            lines += [f"int64_t {size};" for size in sizes if isinstance(size, str)]
        return "".join(f"    {line}\n" for line in lines or ["char nothing;"])


def header(name: str, inputs: Fields, outputs: Fields) -> str:
    upper = name.upper()
    failures = "".join(
        f"    {upper}_{x} = {i}, /* {meaning} */\n"
        for i, (x, meaning) in enumerate(zip(FAILURES, _MEANINGS, strict=False), 1)
    )
    return f"""/* Made by `gnnopt library`. Arrays are contiguous, with the last axis innermost. A uint8_t is 0 or 1. */
#ifndef {upper}_H
#define {upper}_H
#include <stdint.h>
#ifdef __cplusplus
extern "C" {{
#endif

enum {{
    {upper}_OK = 0,
{failures}    {upper}_MESSAGE_BYTES = 256
}};

typedef struct {{
{inputs.declarations("const ")}}} {name}_inputs;

typedef struct {{
{outputs.declarations("")}}} {name}_outputs;

/* Runs the model on up to `threads` threads. It changes no input, and any number of threads may call it at once.
 * After a failure the outputs hold nothing, and `message`, unless it is null, says why. */
int {name}_run(const {name}_inputs *inputs, {name}_outputs *outputs, int threads, char message[{upper}_MESSAGE_BYTES]);

/* Frees the arrays that a run has put in `outputs`. */
void {name}_free({name}_outputs *outputs);

#ifdef __cplusplus
}}
#endif
#endif
"""


def functions(name: str, inputs: Fields, outputs: Fields, features: Sequence[str]) -> str:
    """They are built for any processor, so that they can refuse one."""
    given, taken, freed = [], [], []
    for x, field, sizes in zip(inputs.arrays, inputs.names, inputs.sizes, strict=True):
        shape = ", ".join(f"inputs->{size}" if isinstance(size, str) else str(size) for size in sizes)
        given.append(
            f"{{{'' if sizes else '&'}inputs->{field}, {CODES[x.value.dtype]}, {len(sizes)}, {{{shape or 0}}}}},"
        )
    for i, (x, field, sizes) in enumerate(zip(outputs.arrays, outputs.names, outputs.sizes, strict=True)):
        pointer = f"({TYPES[x.value.dtype]} *)results[{i}].data"
        taken.append(f"outputs->{field} = {pointer};" if sizes else f"outputs->{field} = *{pointer}, free({pointer});")
        taken += [
            f"outputs->{size} = results[{i}].size[{axis}];" for axis, size in enumerate(sizes) if isinstance(size, str)
        ]
        freed += [f"free(outputs->{field});"] * bool(sizes)
    upper, indent = name.upper(), "\n    "
    is_fit = " && ".join(f'__builtin_cpu_supports("{x}")' for x in features) or "1"
    return f"""#include <stdlib.h>
#include <string.h>
{text("host.h")}
#pragma GCC visibility push(default)
{header(name, inputs, outputs)}
#pragma GCC visibility pop

int {name}_run(const {name}_inputs *inputs, {name}_outputs *outputs, int threads,
               char message[{upper}_MESSAGE_BYTES]) {{
    char spare[{upper}_MESSAGE_BYTES];
    if (!message) message = spare;
    if (outputs) memset(outputs, 0, sizeof *outputs);
    if (!inputs || !outputs) return strcpy(message, "the inputs or the outputs are null"), {upper}_BAD_SIZE;
    if (!({is_fit}))
        return strcpy(message, "this processor lacks the library's instructions"), {upper}_CHECK_FAILED;
    const array_t arguments[] = {{
        {(indent + "    ").join([*given, "{0}"])}
    }};
    array_t results[{len(outputs.names) + 1}];
    const int failure = gnnopt_call(arguments, results, threads < 1 ? 1 : threads > 1024 ? 1024 : threads, message);
    if (failure) return failure;
    {indent.join([*taken, "*message = 0;"])}
    return {upper}_OK;
}}

void {name}_free({name}_outputs *outputs) {{
    if (!outputs) return;
    {indent.join([*freed, "memset(outputs, 0, sizeof *outputs);"])}
}}
"""


def machine(program: Program, inputs: Fields) -> tuple[str, bytes, set[Symbol]]:
    """Its source, the weights that it includes, and what it needs of other sources."""
    checks = program.arguments.checks
    used = {step for x in program.variants for step in needed([*x.outputs, *x.checks, *checks])}
    constants = {x: tensor for x, tensor in program.constants.tensors.items() if x.step in used}
    weights, rows = bytearray(), []
    for x, tensor in constants.items():
        rows.append(
            f"{{weights + {len(weights)}, {CODES[x.dtype]}, {x.rank}, {{{', '.join(map(str, tensor.shape)) or 0}}}}},"
        )
        weights += tensor.numpy().tobytes() + bytes(-tensor.nbytes % 64)
    given = [*(x.value for x in inputs.arrays), *constants]
    variants = [assemble(given, x.outputs, [*checks, *x.checks]) for x in program.variants]
    symbols = {x for variant in variants for x in variant.symbols if isinstance(x, Symbol) and x is not TORCH}

    def address(x: Symbol | str) -> str:
        return quoted(x) if isinstance(x, str) else "0" if x is TORCH else symbol_name(*x)

    def listed(items: Sequence[str], each: int = 1) -> str:
        return "{\n" + "".join(f"    {' '.join(items[i : i + each])}\n" for i in range(0, len(items), each)) + "}"

    counts = f"ARGUMENTS = {len(inputs.names)}, CONSTANTS = {len(rows)}, RESULTS = {len(program.outputs)}"
    programs = [listed([f"{x}," if x != -(2**63) else "INT64_MIN," for x in variant.words], 16) for variant in variants]
    tables = [listed([*(f"{address(x)}," for x in variant.symbols), "0"]) for variant in variants]
    lines = [
        machine_source(),
        text("host.h"),
        f'__asm__(".pushsection .rodata\\n.balign 64\\nweights:\\n.incbin \\"{WEIGHTS}\\"\\n.popsection");',
        'extern const char weights[] __attribute__((visibility("hidden")));',
        *(f"extern const char {symbol_name(*x)}[];" for x in sorted(symbols)),
        f"enum {{ {counts}, VARIANTS = {len(variants)} }};",
        f"static const char *const argument_names[] = {listed([*(f'{quoted(x)},' for x in inputs.names), '0'])};",
        f"static const array_t constants[] = {listed([*rows, '{0}'])};",
        f"static const int64_t *const programs[] = {listed([f'(const int64_t[]){x},' for x in programs])};",
        f"static const void *const *const symbols[] = {listed([f'(const void *const[]){x},' for x in tables])};",
        text("host.c"),
    ]
    return "\n".join(lines), bytes(weights) + bytes(64), symbols
