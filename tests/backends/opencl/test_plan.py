"""Plans and layouts, which need no device."""

from itertools import combinations

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from unetcl.backends.engine import RunSpec
from unetcl.backends.opencl.planning.hardware import Hardware
from unetcl.backends.opencl.planning.layout import Layout
from unetcl.backends.opencl.planning.plan import Memory, Plan, Program, Tensor
from unetcl.backends.opencl.planning.planner import Planner
from unetcl.graph import Shape
from unetcl.graph.builder import random_unet


def plan_of(*launches):
    plan = Plan(Hardware("cpu"), Layout(8), {}, {})
    for memories in launches:
        plan.launch_each(Program.of("any.cl"), "any", 1, *memories)
    return plan


def test_a_chain_needs_two_slots():
    a, b, c, d = map(Memory, (10, 40, 30, 20))
    slots, sizes = plan_of([a, b], [b, c], [c, d]).assign_slots()
    assert sizes == [40, 30] and slots == {b: 0, d: 0, a: 1, c: 1}


def test_inputs_live_from_the_start_and_the_result_to_the_end():
    early, late, result, scratch = (Memory(8) for _ in range(4))
    plan = plan_of([early], [late, result], [scratch])
    plan.inputs, plan.result = [late], result
    slots, _ = plan.assign_slots()
    assert slots[late] != slots[early] and slots[result] != slots[scratch]


def test_a_steps_output_outlives_the_steps_later_launches():
    out, table = Memory(8), Memory(8)
    plan = plan_of([out], [table])
    plan.tensors["out"], plan.ready["out"] = Tensor(None, None, out, None), 2
    slots, _ = plan.assign_slots()
    assert slots[out] != slots[table]


@given(
    st.lists(st.integers(1, 99), min_size=8, max_size=8),
    st.lists(st.sets(st.integers(0, 7), max_size=3), max_size=12),
)
def test_memories_alive_at_once_never_share_a_slot(nbytes, uses):
    memories = [Memory(size) for size in nbytes]
    slots, sizes = plan_of(*([memories[index] for index in used] for used in uses)).assign_slots()
    assert all(sizes[slot] >= memory.nbytes for memory, slot in slots.items())
    for step in range(len(uses)):
        alive = set().union(*uses[: step + 1]) & set().union(*uses[step:])
        assert all(slots[memories[a]] != slots[memories[b]] for a, b in combinations(alive, 2))


def test_a_unet_takes_far_less_than_the_sum_of_its_tensors():
    plan = Planner(random_unet(8, 3), Hardware("cpu"), "fp32", []).tuned((1, 64, 64, 3), np.uint8, RunSpec())
    assert sum(plan.assign_slots()[1]) < 0.3 * sum(tensor.memory.nbytes for tensor in plan.tensors.values())


def test_launch_is_rounded_up_to_whole_groups():
    plan = plan_of()
    plan.launch(Program.of("any.cl"), "any", (65, 3), (64, 2))
    assert plan.launches[0].size == (128, 4)


def test_layout_is_block_batch_row_column_lane_with_zero_padding():
    x = np.arange(1, 13, dtype=np.float32).reshape(2, 3, 1, 2)
    packed = Layout(2).pack(x)
    assert packed.ravel().tolist() == [1, 3, 2, 4, 7, 9, 8, 10, 5, 0, 6, 0, 11, 0, 12, 0]
    assert packed.nbytes == Layout(2).nbytes(Shape(*x.shape))
    np.testing.assert_array_equal(Layout(2).unpack(packed, Shape(*x.shape))[:, :3], x)
