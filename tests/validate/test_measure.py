import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unetcl.graph import ops
from unetcl.graph.builder import RandomGraph
from unetcl.validate.measure import logits_of, measure, squashed_tolerance

REFERENCE = np.array([[1, -8], [2, 4]], np.float32)


def test_error_is_the_largest_difference_over_the_references_peak():
    difference = measure(np.array([[1, -8], [4, 3]], np.float32), REFERENCE)
    assert difference[:6] == (0.25, 3 / 32, (1, 0), 4, 2, 8)
    assert difference.passes(0.25) and not difference.passes(0.24)


@pytest.mark.parametrize(("value", "problem"), [(np.nan, "NaN"), (np.inf, "infinity"), (-np.inf, "infinity")])
def test_what_is_not_finite_fails_on_either_side_and_on_both(value, problem):
    spoilt = REFERENCE.copy()
    spoilt[1, 1] = value
    for difference in measure(spoilt, REFERENCE), measure(REFERENCE, spoilt), measure(spoilt, spoilt):
        assert (difference.problem, difference.position) == (problem, (1, 1))
        assert not difference.passes(np.inf)


def test_shapes_that_would_broadcast_and_empty_tensors_fail():
    assert measure(np.ones((1, 2)), np.ones((2, 2))).problem == "shape 1×2, expected 2×2"
    assert not measure(np.ones(0), np.ones(0)).passes(1)


def test_all_zero_reference():
    assert measure(np.zeros(3), np.zeros(3)).passes(0)
    assert not measure(np.full(3, 1e-6), np.zeros(3)).passes(1e-2)


def test_integers_do_not_wrap():
    assert measure(np.array([9], np.uint8), np.array([10], np.uint8)).error == pytest.approx(0.1)


@given(st.tuples(*[st.integers(0, 2)] * 4))
def test_one_wrong_value_is_found_in_any_memory_order(position):
    expected = np.ones((3, 3, 3, 3), np.float32).transpose(0, 3, 1, 2)
    found = expected.copy("K")
    found[position] = 1.001
    assert measure(found, expected).position == position


def test_only_a_final_sigmoid_gets_the_allowance_of_its_logits():
    net = RandomGraph(1)
    logits = net.conv(net.add(ops.Activation("sigmoid"), net.input), 1)
    sigmoid = net.add(ops.Activation("sigmoid"), logits)
    output = net.add(ops.Identity(), sigmoid)
    assert logits_of(net.graph()) == {sigmoid: logits, output: logits}
    assert squashed_tolerance(1e-4, peak_logit=20, peak=1) == pytest.approx(5e-4)
    assert squashed_tolerance(1e-4, peak_logit=np.inf, peak=1) == 1e-4
