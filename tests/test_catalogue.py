import math
import os

import pytest
from catalogue import FORMS, LIBRARIES, PAGE, PYG, W, arguments, in_form, row
from helpers import assert_matches, results

import gnnopt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::gnnopt.FallbackWarning")


@pytest.mark.parametrize(("library", "name"), [(library, x) for library in LIBRARIES for x in LIBRARIES[library]])
def test_layer(library, name, work):
    entry = LIBRARIES[library][name]
    model, args = entry.build().double(), arguments(entry)
    report = gnnopt.explain(model, *args)
    if entry.fallback in (None, "no message"):
        compiled = assert_matches(model, *args, tolerance=1e-7)
        compiled(*args)  # The first call may have set an attribute.
        work.clear()
        assert_matches(model, *arguments(entry, nodes=60, edges=400), compiled=compiled, tolerance=1e-7)
        assert bool(report.kernels) == (entry.fallback is None)
        assert not work or entry.fallback
        kept = [x for x in report.saved if x.domain is gnnopt.Domain.EDGE and math.prod(x.shape) >= W // 2]
        assert bool(kept) == entry.keeps_edges, kept
    else:
        with pytest.warns(gnnopt.FallbackWarning, match=entry.fallback):
            assert_matches(model, *args, strict=False)
    section = PAGE.read_text().split(f"## {library}\n")[1]
    assert row(name, entry, report) in section, "docs/support.md is out of date: run tests/catalogue.py"


@pytest.mark.parametrize("name", PYG)
@pytest.mark.slow
def test_pygs_other_forms(name):
    """With no kernel, since those are the same for each form. Layers take turns, unless GNNOPT_FORMS is "all"."""
    entry, taken = PYG[name], []
    forms = [form for form, (replaced, _) in FORMS.items() if replaced in entry.arguments.split()]
    start = list(PYG).index(name) % len(forms)
    for form in forms[start:] + forms[:start]:
        model = entry.build().double()
        try:
            results(model, args := in_form(entry, form))
        except Exception:
            continue  # The layer does not take this form.
        assert_matches(model, *args, backend="reference", tolerance=1e-7)
        taken.append(form)
        if os.environ.get("GNNOPT_FORMS") != "all":
            break
    assert taken
