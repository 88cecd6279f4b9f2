"""Every shape of work-group against NumPy. The self-test runs more blocks, but only as the rule would."""

from functools import partial

import pytest

from unetcl.backends.engine import RunSpec
from unetcl.backends.opencl.families.portable import capacity, rule
from unetcl.backends.opencl.families.portable.groups import GROUP_SHAPES, Choice, Method
from unetcl.backends.opencl.runtime.devices import select_device
from unetcl.graph import Shape, Window, ops
from unetcl.validate.block_cases import block, unet
from unetcl.validate.cases import Case
from unetcl.validate.fusion_cases import case_of, normed, residual_unit, skipped
from unetcl.validate.selftest import Suite, run_case

LEAKY = ops.Activation("leaky_relu", 0.3)
CHOICES = [
    Choice(
        method,
        group,
        tile=2 if method == Method.STAGED and index % 2 else 4,
        splits=(1, 2, 16, 1)[index % 4] if method == Method.GENERAL else 1,
    )
    for method, groups in GROUP_SHAPES.items()
    for index, group in enumerate(groups)
]


def case(shape, **options):
    return Case(f"block {options}", shape, partial(block, **options))


SAME_3X3 = [
    case(Shape(2, 3, 18, 34), inputs=(9, 35), outputs=70, upsampled=(1,), residual=True, norm_after=True),
    case(Shape(1, 3, 6, 10), inputs=(8, 3), outputs=5, upsampled=(0, 1), activation=LEAKY, pool=True),
    case(Shape(3, 7, 17, 5), inputs=(), outputs=33, activation=None),
    case(Shape(1, 3, 19, 21), inputs=(), outputs=20, head=5),
    # Guarded buffers hold NaN outside each layer's window, and Winograd's tiles must not take it in.
    Case(
        "window", Shape(1, 3, 40, 56), partial(unet, width=6, depth=1), RunSpec(window=Window(19, 26, 23, 33))
    ),
]
ANY_SHAPE = [
    case(Shape(2, 3, 13, 19), inputs=(), outputs=3, kernel=(7, 2), stride=(2, 1), dilation=(1, 3)),
    case(Shape(2, 21, 5, 9), inputs=(), outputs=4, transposed=True, kernel=(3, 1), crop=(0, 0, 1, -1)),
    case(Shape(3, 3, 18, 22), inputs=(9, 6), outputs=2, upsampled=(1,), residual=True, norm_after=True),
]
GROUPED = case(Shape(2, 35, 9, 18), inputs=(), outputs=75, groups=5)
CASES = {
    Method.DIRECT: SAME_3X3,
    Method.FUSED: [*SAME_3X3, GROUPED],
    Method.STAGED: SAME_3X3,
    Method.GENERAL: [SAME_3X3[0], *ANY_SHAPE, GROUPED],
    Method.NARROW: [*ANY_SHAPE, SAME_3X3[3]],
    Method.DEPTHWISE: [
        case(Shape(2, 19, 13, 9), inputs=(), outputs=19, groups=19, residual=True, norm_after=True),
        case(Shape(1, 3, 6, 10), inputs=(9,), outputs=9, groups=9, upsampled=(0,), stride=(1, 2)),
    ],
}
# Prologues, statistics and depth taps together, so that they cost each method one more program.
VOLUME = Shape(2, 1, 4, 10, 18)
SCALED_VOLUMES = [
    case_of("volume", VOLUME, normed, inputs=11, outputs=7, activation="prelu", mean=100, stride=(2, 1, 1)),
    case_of("volume", VOLUME, normed, inputs=9, outputs=9, groups=9),
    case_of("volume", VOLUME, residual_unit, width=6),
    case_of("volume", VOLUME, skipped, width=6),
]


def check(choice, cases, device, monkeypatch):
    """Every block that can take the choice does."""
    usual, used = rule.choices, []

    def forced(block, hardware):
        used.append(choice in rule.possible(block, hardware))
        return [choice] if used[-1] else usual(block, hardware)

    monkeypatch.setattr(rule, "choices", forced)
    outcomes = [run_case(each, select_device(device), Suite(("portable",), "fp32")) for each in cases]
    assert [(outcome.taken, outcome.failure) for outcome in outcomes] == [(True, None)] * len(outcomes)
    if not any(used):
        pytest.skip("the device is too small for this work-group")


def named(choice):
    return f"{choice.method.name}{tuple(choice.group)}{' joined' * choice.joined}"


@pytest.mark.parametrize("cut", [False, True], ids=["whole", "cut into launches"])
@pytest.mark.parametrize("choice", [*CHOICES, CHOICES[0]._replace(joined=1)], ids=named)
def test_choice_agrees_with_numpy(device, choice, cut, monkeypatch):
    if cut:
        monkeypatch.setattr(capacity, "launch_products", lambda hardware: 400_000)
    check(choice, CASES[choice.method], device, monkeypatch)


@pytest.mark.parametrize("choice", {choice.method: choice for choice in CHOICES}.values(), ids=named)
def test_norms_span_whole_volumes_however_the_launches_are_cut(device, choice, monkeypatch):
    monkeypatch.setattr(capacity, "launch_products", lambda hardware: 400_000)
    check(choice, SCALED_VOLUMES, device, monkeypatch)
