"""How the CPU family packs weights and cuts work. None of this needs a device."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unetcl.backends.engine import RunSpec
from unetcl.backends.opencl.families.cpu import CpuFamily, direct, taps, winograd, winograd_batches
from unetcl.backends.opencl.families.cpu.tile import choose_tile
from unetcl.backends.opencl.planning.hardware import Hardware
from unetcl.backends.opencl.planning.plan import Constant
from unetcl.backends.opencl.planning.planner import Planner
from unetcl.graph import Graph, Shape, Window, ops
from unetcl.graph.builder import RandomGraph, random_unet
from unetcl.graph.fusion import fuse
from unetcl.validate.block_cases import block_cases

AVX2 = choose_tile(8, 8, 32)


@pytest.fixture(scope="module")
def zf_unet():
    return random_unet()


def plan_for(graph, shape, **hardware):
    processor = Hardware("cpu", **hardware)
    return Planner(graph, processor, "fp32", [CpuFamily(processor, "fp32")]).tuned(shape, np.uint8, RunSpec())


def last_block(net, height=12, width=12):
    graph = net.graph()
    return fuse(graph, graph.shapes(Shape(1, graph.input_channels, height, width)), [lambda _: True])[-1]


def test_transformed_weights_are_the_kernels_polynomial_at_each_point():
    net = RandomGraph(20)
    net.conv(net.input, 21)
    block = last_block(net)
    packed = winograd.pack_weights(block, winograd.Method(4, False, 16, 12), AVX2)
    first, second = (
        packed[1, : 36 * 16 * 16].reshape(6, 6, 16, 16),
        packed[1, 36 * 16 * 16 :].reshape(6, 6, 8, 16),
    )
    powers = np.array([(1, -1, 1), (1, 0, 0), (0, 0, 1), (1, 1, 1), (1, 2, 4), (1, -2, 4)])
    expected = np.zeros((6, 6, 24, 16))
    expected[:, :, :20, :5] = np.einsum("iy,jx,ocyx->ijco", powers, powers, block.conv.weights[16:])
    np.testing.assert_allclose(np.concatenate([first, second], axis=2), expected, atol=1e-5)


def test_raw_weights_are_only_rearranged():
    net = RandomGraph(16)
    net.conv(net.input, 32)
    block = last_block(net)
    packed = winograd.pack_weights(block, winograd.Method(6, True, 8, 12), AVX2).reshape(2, 2, 3, 3, 8, 2, 8)
    for output, channel, y, x in np.ndindex(32, 16, 3, 3):
        place = output // 16, channel // 8, y, x, channel % 8, output // 8 % 2, output % 8
        assert packed[place] == block.conv.weights[output, channel, y, x]


def test_zf_unets_packed_weights_leave_room_in_350_megabytes(zf_unet):
    launches = plan_for(zf_unet, (1, 224, 224, 3)).launches
    assert (
        sum(arg.make().nbytes for each in launches for arg in each.args if isinstance(arg, Constant)) < 160e6
    )
    assert len({launch.program for launch in launches}) == 4


@pytest.mark.parametrize("vector_width", [4, 8, 16])
def test_64_cores_all_get_work_on_a_few_images(zf_unet, vector_width):
    for batch, least in (1, 16), (4, 64):
        plan = plan_for(zf_unet, (batch, 224, 224, 3), compute_units=64, vector_width=vector_width)
        assert min(launch.size[0] for launch in plan.launches) >= least


@given(st.integers(1, 200), st.sampled_from([4, 6]))
def test_last_tile_is_the_smallest_that_covers_the_rest(length, size):
    rest = length - (len(range(0, length, size)) - 1) * size
    assert winograd.last_tile(length, size) == min(tile for tile in (2, 4, 6) if tile >= rest)


@given(
    st.integers(1, 10**6),
    st.integers(1, 200),
    st.integers(1, 64),
    st.integers(1, 128),
    st.sampled_from([8, 16]),
)
def test_batches_are_never_empty_and_fit_the_kernels_table(tiles, most, parts, workers, lanes):
    tile = choose_tile(lanes, lanes, 64)
    method = winograd.Method(6, most > 50, 64, most)
    batches, unit = winograd_batches.count_batches(tiles, method, parts, tile, [tile.rows, 4], workers)
    sizes = np.diff(np.arange(batches + 1) * len(range(0, tiles, unit)) // batches) * unit
    assert sizes.min() > 0 and sizes.max() <= min(max(most, tile.rows), winograd_batches.MAX_BATCH)


@given(
    st.integers(1, 600), st.integers(1, 600), st.integers(24, 1024), st.integers(1, 32), st.integers(1, 128)
)
def test_patches_keep_every_worker_busy_that_rows_and_panels_can(height, width, positions, panels, workers):
    grid = Window(0, 0, height, width)
    cut = direct.cut_work(1, grid, (positions, 256, AVX2.rows), panels, workers, fixed=False)
    assert 1 <= cut.ranges <= panels and 1 <= cut.rows <= height and 1 <= cut.columns <= width
    assert cut.patches(grid) * cut.ranges >= min(workers, height * panels)


def test_a_small_image_gives_each_of_16_threads_one_task():
    method, tile = winograd.Method(6, False, 128, 36), choose_tile(16, 16, 128)._replace(vectors=4)
    assert winograd_batches.count_batches(100, method, 2, tile, [12, 6], 16)[0] * 2 == 16


def test_only_short_layers_on_many_cores_share_a_launch(zf_unet):
    def launches(side, cores):
        return len(plan_for(zf_unet, (1, side, side, 3), compute_units=cores).launches)

    apart = 22 + 2 + 2  # the convolutions, two of which are in two parts, and the pixels in and out
    assert launches(224, 2) == launches(1536, 16) == apart
    assert launches(224, 16) < apart / 2


def test_a_chain_of_layers_takes_no_more_memory_for_its_length():
    def needed(layers):
        net = RandomGraph(32)
        x = net.input
        for _ in range(layers):
            x = net.conv(x, 32)
        plan = plan_for(net.graph(), (1, 64, 64, 32), compute_units=16)
        assert len(plan.launches) < layers
        return sum(plan.assign_slots()[1])

    assert needed(30) == needed(6)


def test_neither_an_upsample_nor_a_transposed_stride_costs_products():
    net = RandomGraph(8)
    net.conv(net.add(ops.Resize("nearest"), net.input), 8, (2, 2))
    assert [len(each) for each in taps.phase_taps(last_block(net)).values()] == [1, 2, 2, 4]
    net = RandomGraph(8)
    net.conv_transpose(net.input, 8, (3, 3), crop=(0, 0, 1, 1))
    assert [len(each) for each in taps.phase_taps(last_block(net)).values()] == [4, 2, 2, 1]


def test_the_quick_self_test_takes_every_branch_of_the_kernels():
    processor, taken = Hardware("cpu", compute_units=2), set()
    for case in block_cases():
        planner = Planner(case.graph()[0], processor, "fp32", [CpuFamily(processor, "fp32")])
        plan = planner.tuned(case.pixels(case.shape).shape, case.dtype, case.job)
        taken |= plan.paths["cpu"] | {launch.kernel for launch in plan.launches}
    both = ["depth", "prelu", "prologue", "residual prologue", "scaling"]
    branches = {
        "direct": [
            "dense",
            "dense of planar sources",
            "sparse",
            "depthwise",
            "narrow",
            "narrow of planar sources",
        ],
        "winograd": [
            "raw",
            "narrow",
            "skipping",
            "upsampled",
            "strided",
            "transposed",
            "rolling",
            "statistics",
        ],
    }
    assert taken >= {
        "scatter",
        *(f"{kernel}: {name}" for kernel in branches for name in branches[kernel] + both),
    }


@pytest.mark.parametrize(("widest", "side", "wanted"), [(512, 16, False), (512, 7, True), (1024, 16, True)])
def test_the_least_gain_from_skipping_zeros_is_not_worth_a_program(widest, side, wanted):
    net = RandomGraph(3)
    low = net.relu(net.conv(net.relu(net.conv(net.input, widest, (1, 1))), 512, (1, 1)))
    net.conv(net.add(ops.Resize("nearest"), low), 32)
    kernels = [launch.kernel for launch in plan_for(net.graph(), (1, side, side, 3)).launches]
    assert ("scatter" in kernels) == wanted


def test_only_a_relu_makes_skipping_zeros_worth_while(zf_unet):
    def scattered(graph, side):
        return sum(launch.kernel == "scatter" for launch in plan_for(graph, (1, side, side, 3)).launches)

    elu = ops.Activation("elu", 1.0, 1.0)
    nodes = (replace(n, op=elu) if getattr(n.op, "kind", "") == "relu" else n for n in zf_unet)
    assert scattered(zf_unet, 448) == 2  # the upsampled sources of 1024 and 512 channels
    assert scattered(zf_unet, 224) == 3  # and the second layer at side 7
    assert scattered(Graph(tuple(nodes), zf_unet.outputs), 224) == 0
