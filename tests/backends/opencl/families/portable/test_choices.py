"""What the family takes, how it chooses, and the limits that its plans keep. None of this needs a device."""

from collections import Counter
from math import prod

import pytest

from tests.backends.opencl.families.portable.blocks import LARGE_GPU, SMALL_GPU, block_of, plan_of
from unetcl.backends.engine import RunSpec
from unetcl.backends.opencl.families.portable import PortableFamily, capacity
from unetcl.backends.opencl.families.portable.groups import Choice, Method
from unetcl.backends.opencl.planning import settings
from unetcl.backends.opencl.planning.plan import Constant, Memory
from unetcl.graph import Shape, Window
from unetcl.graph.builder import random_unet

SIZES = (1, 224, 224, 3), (16, 224, 224, 3), (1, 864, 1184, 3)


@pytest.fixture(scope="module")
def network():
    return random_unet()


def chosen(block, hardware=LARGE_GPU):
    return Choice.of(PortableFamily(hardware, "fp32").setting(block))


def constants(plan):
    return {arg.key: arg for launch in plan.launches for arg in launch.args if isinstance(arg, Constant)}


@pytest.mark.parametrize(
    ("shape", "outputs", "method", "tile"),
    [  # each was the fastest on an H200
        (Shape(16, 3, 224, 224), 32, Method.DIRECT, 4),
        (Shape(16, 32, 224, 224), 32, Method.FUSED, 4),
        (Shape(16, 64, 112, 112), 64, Method.FUSED, 4),
        (Shape(16, 256, 28, 28), 256, Method.STAGED, 4),
        (Shape(1, 128, 56, 56), 128, Method.STAGED, 4),
        (Shape(1, 512, 7, 7), 1024, Method.STAGED, 2),
    ],
)
def test_rule_picks_the_method_that_suits_the_layer(shape, outputs, method, tile):
    choice = chosen(block_of(shape, inputs=(), outputs=outputs))
    assert (choice.method, choice.tile) == (method, tile)


def test_long_sums_are_split_only_where_the_device_would_stand_idle():
    block = block_of(Shape(1, 256, 14, 14), inputs=(), outputs=256, stride=(2, 2))
    assert chosen(block).splits > 1
    assert chosen(block, LARGE_GPU._replace(compute_units=2)).splits == 1


@pytest.mark.parametrize(
    ("options", "accepted"),
    [
        ({"inputs": (5, 9), "upsampled": (1,), "residual": True, "pool": True}, True),
        ({"outputs": 32, "head": 19}, True),
        ({"kernel": (7, 7), "stride": (2, 2)}, True),
        ({"transposed": True}, True),
        ({"groups": 32}, True),
        ({"inputs": (8,) * 6}, True),
        ({"inputs": (8,) * 7}, False),
        ({"outputs": 32, "head": 16}, False),
        ({"outputs": 33, "head": 1}, False),
        ({"kernel": (1, 1), "pool": True}, False),
        ({"groups": 2}, True),
        ({"outputs": 64, "groups": 32}, True),
        ({"inputs": (16, 16), "groups": 2}, False),
    ],
)
def test_accepts_exactly_the_blocks_that_it_has_variants_for(options, accepted):
    family, block = PortableFamily(LARGE_GPU, "fp32"), block_of(**options)
    assert family.accepts(block) == bool(family.variants(block)) == accepted


def test_tuned_setting_is_used_unless_it_is_not_on_offer():
    family, block = PortableFamily(LARGE_GPU, "fp32"), block_of()
    first, *_, last = family.variants(block)
    key = settings.key_for("portable", "fp32", block)
    family.tuned = {key: last}
    assert family.setting(block) == last != first
    family.tuned = {key: {**last, "item_quads": 3}}
    assert family.setting(block) == first


@pytest.mark.parametrize("pixels", SIZES)
def test_full_network_is_wholly_fused_in_fewer_than_ten_programs(network, pixels):
    launches = plan_of(network, LARGE_GPU, pixels).launches
    assert [launch.kernel for launch in launches if launch.family == "plain"] == ["export_result"]
    assert len({launch.layer for launch in launches if launch.family == "portable"}) == 22
    assert len({launch.program for launch in launches if launch.family == "portable"}) < 10


def test_full_network_fits_in_one_gigabyte_with_its_weights(network):
    sizes = {}
    for precision in "fp32", "fp16":
        plan = plan_of(network, SMALL_GPU, SIZES[0], precision)
        sizes |= {key: each.make().nbytes for key, each in constants(plan).items() if key not in sizes}
        buffers = plan.assign_slots()[1] + [sizes[key] for key in constants(plan)]
        assert max(buffers) <= SMALL_GPU.max_allocation
        assert sum(buffers) <= 0.6 * SMALL_GPU.global_bytes  # the driver and the desktop need the rest


@pytest.mark.parametrize(("items", "local_bytes"), [(256, 32768), (128, 32768), (64, 16384)])
def test_every_variant_is_within_the_devices_groups_and_local_memory(network, items, local_bytes):
    hardware = SMALL_GPU._replace(max_group_size=items, local_bytes=local_bytes)
    assert all(prod(launch.group) <= items for launch in plan_of(network, hardware, SIZES[0]).launches)
    for options in {"pool": True}, {"stride": (2, 2)}, {"groups": 32}:
        variants = PortableFamily(hardware, "fp32").variants(block_of(**options))
        groups = [Choice.of(variant).group for variant in variants]
        assert groups and all(each.items <= items and each.local_bytes <= local_bytes for each in groups)


def test_scratch_is_bounded_whatever_the_image(network):
    plan = plan_of(network, SMALL_GPU, (1, 2048, 2048, 3))
    for launch in plan.launches:
        if launch.family == "portable":
            assert sum(arg.nbytes for arg in launch.args if isinstance(arg, Memory)) <= 10**9 / 16


def test_long_layers_are_cut_into_short_launches(network):
    plan = plan_of(network, SMALL_GPU, (1, 2048, 2048, 3))
    kernels = "conv_direct", "winograd_fused", "winograd_product"
    counts = Counter(launch.layer for launch in plan.launches if launch.kernel in kernels)
    for layer, count in counts.items():
        fewest_products = network[layer].op.weights.size * prod(plan.shapes[layer][2:]) / 4
        assert fewest_products / count <= capacity.launch_products(SMALL_GPU)
    assert len(counts) == 22


def test_window_spares_work(network):
    def last_layer_items(job):
        launches = plan_of(network, LARGE_GPU, (1, 512, 512, 3), job=job).launches
        return launches[-2].size[0] // launches[-2].group[0]

    assert last_layer_items(RunSpec()) == 32 * 32
    assert last_layer_items(RunSpec(window=Window(192, 192, 320, 256))) == 8 * 4
