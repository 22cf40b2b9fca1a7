"""Every text gives a graph, or an error that says where it is wrong."""

import re

import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from redux import Genred
from redux.formulas.graph import COLUMN, PARAMETER, ROW, variable
from redux.formulas.text.language import OPERATORS
from redux.formulas.text.parser import parse

NAMES = {"x": variable(0, 4, ROW), "y": variable(1, 4, COLUMN), "s": variable(2, 1, PARAMETER)}
ALIASES = ["x = Vi(4)", "y = Vj(4)", "s = Pm(1)"]
CALLS = sorted(name for name in OPERATORS if name.isidentifier())
SIGNS = sorted(set(OPERATORS) - set(CALLS))
# What Python itself says of a fault, in place of the user's terms.
UNCLEAR = re.compile(r"division|out of range|unpack|empty sequence|iterable|convert|math |not in list|zip\(")

INTEGERS = st.sampled_from(["0", "1", "2", "3", "4", "-1", "400", "-400", "16777216", "999999999999999999"])
NUMBERS = INTEGERS | st.sampled_from(["0.5", "-0.5", "1e308", "1e-320", "0.0", "1e999", "2.", "9" * 30])
LISTS = st.lists(st.sampled_from(["0", "1", "2", "4", "-1", "-2"]), max_size=3).map(lambda ns: f"[{', '.join(ns)}]")


@st.composite
def calls(draw, formulas):
    """Draws a call, mostly with arguments of the right kinds, so that the operators' own checks are reached."""
    name = draw(st.sampled_from(CALLS))
    kinds = OPERATORS[name].kinds.lower() if draw(st.integers(0, 9)) < 9 else draw(st.text("fil", max_size=4))
    return f"{name}({', '.join(draw({'f': formulas, 'i': INTEGERS, 'l': LISTS}[kind]) for kind in kinds)})"


FORMULAS = st.recursive(
    st.sampled_from([*NAMES, "x", "y", "(x - y)"]) | NUMBERS,
    lambda inner: calls(inner) | calls(inner) | st.tuples(inner, st.sampled_from(SIGNS), inner).map(" ".join),
    max_leaves=8,
)
TOKENS = st.sampled_from([*NAMES, *SIGNS, *"()[],.'\"\\\n\0_é²٣"]) | st.sampled_from(CALLS).map("{}(".format) | NUMBERS
DAMAGED = st.builds(lambda text, at, new: text[:at] + new + text[at + 1 :], FORMULAS, st.integers(0, 20), TOKENS)
quick = settings(max_examples=1500, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def parsed(text):
    try:
        return parse(text, NAMES)
    except (NameError, ValueError) as error:
        message = str(error)
    assert re.search(r"at position \d+ of the formula|is a list, and no formula", message)
    assert not UNCLEAR.search(message.partition("at position")[0].partition("'")[0])
    return None


@quick
@given(st.text() | st.lists(TOKENS).map("".join) | DAMAGED)
@example("__import__('os')")
def test_any_text(text):
    formula = parsed(text)
    assert formula is None or formula.size >= 1


@quick
@given(FORMULAS)
@example("RatCst(1, 0)")
@example("x * y - 1e308")
@example("1e308")
@example("Round(x, 400)")
@example("Round(x, -400)")
def test_what_parses_can_be_reduced(text):
    formula = parsed(text)
    if formula is not None and "Var(" not in text and "16777216" not in text and formula.size < 1000:
        result = Genred(text, ALIASES, axis=1)(torch.rand(2, 4), torch.rand(3, 4), torch.rand(1))
        assert result.shape == (2, formula.size)
