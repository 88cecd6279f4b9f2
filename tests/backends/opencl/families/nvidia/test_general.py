"""The general tensor-core kernel's logic, on the emulator, and the plans that lead to it."""

import numpy as np
import pytest

from tests.backends.opencl.families.nvidia import emulator
from unetcl.backends.engine import TOLERANCE, RunSpec, wrong_pixels
from unetcl.backends.numpy import NumpyEngine
from unetcl.backends.opencl.engine import OpenCLEngine
from unetcl.backends.opencl.families.nvidia.general import launches, records, transfers
from unetcl.backends.opencl.planning.family import choose_families
from unetcl.backends.opencl.planning.hardware import Hardware
from unetcl.backends.opencl.planning.plan import OUTBOX
from unetcl.backends.opencl.planning.planner import Planner
from unetcl.backends.opencl.runtime.devices import select_device
from unetcl.errors import InputError
from unetcl.graph import Shape, Window, ops
from unetcl.graph.builder import RandomGraph, random_unet
from unetcl.validate.fusion_cases import grown
from unetcl.validate.measure import measure
from unetcl.validate.selftest import Suite, run_case

BUILDS = pytest.mark.parametrize(
    ("family", "precision"), [("wgmma", "fp16"), ("wgmma", "fp32"), ("mma", "fp16")]
)
HOPPER = Hardware(
    "gpu", compute_units=132, nvidia_capability=(9, 0), global_bytes=80 << 30, max_allocation=20 << 30
)
JOB = RunSpec((1 / 64,), (-2,))


@pytest.fixture
def hopper(monkeypatch):
    if not emulator.CLANG:
        pytest.skip("the emulator needs clang")
    emulator.install(monkeypatch)
    return lambda multiprocessors: emulator.as_hopper(select_device("cpu"), multiprocessors)


def normed(net, x):
    gamma, beta = 1 + net.normal(2, net.channels[x], scale=0.2)
    norm = ops.GroupNorm(gamma, beta, net.channels[x])
    return net.add(ops.Activation("leaky_relu", 0.1), net.add(norm, x))


def like_nnunet(rank):
    """Only one source of the last wide convolution has a norm before it."""
    net = RandomGraph(2, rank=rank)
    skip = normed(net, net.conv(net.input, 32))
    low = normed(net, net.conv(skip, 64, stride=(2,) * rank))
    joined = net.add(ops.Concat(), net.conv_transpose(low, 32), skip)
    net.conv(normed(net, net.conv(joined, 16)), 3, (1,) * rank)
    return net.graph()


def like_efficientnet():
    net = RandomGraph(2)
    skip = net.relu(net.batch_norm(net.conv(net.input, 24, (5, 5))))
    x = net.conv(net.add(ops.Pool("max", (3, 3), (2, 2), (1, 1, 1, 1)), skip), 48, (1, 1))
    x = net.add(ops.Activation("swish"), net.conv(x, 48, groups=48))
    squeezed = net.relu(net.conv(net.add(ops.GlobalPool("average"), x), 6, (1, 1)))
    gate = net.add(ops.Activation("sigmoid"), net.conv(squeezed, 48, (1, 1)))
    x = net.conv(net.add(ops.Binary("multiply"), x, gate), 24, (1, 1))
    x = net.add(ops.Binary("add"), net.add(ops.Resize("linear", (2, 2)), x), skip)
    net.conv(net.relu(net.conv(x, 8)), 1)
    return net.graph()


@pytest.mark.parametrize(("precision", "first"), [("fp16", 0), ("fp32", 1)])
def test_one_self_test_case_of_each_kind_passes(hopper, precision, first):
    suite, one_each = Suite(("wgmma",), precision), {}
    for case in suite.cases():
        one_each.setdefault(case.group, case)
    cases = [one_each[group] for group in sorted(one_each)[first::2]]
    outcomes = {case.name: run_case(case, hopper(3), suite) for case in cases}
    assert not {name: outcome.failure for name, outcome in outcomes.items() if outcome.failure}
    assert sum(outcome.taken for outcome in outcomes.values()) > len(outcomes) / 2


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_the_self_test_takes_every_branch_of_the_kernel(precision):
    taken = set()
    for case in Suite(("wgmma",), precision).cases():
        hardware, pixels = HOPPER._replace(compute_units=case.units or 132), case.pixels(case.shape)
        planner = Planner(
            case.graph()[0], hardware, precision, choose_families(hardware, precision, ["wgmma"])
        )
        taken.update(planner.tuned(pixels.shape, pixels.dtype, case.job).paths.get("wgmma", ()))
    assert taken >= {"alternate stages", "large record", "shortcut", "split-K", "gate", "delivery"}
    assert taken >= {"gate by layers", "deepened source", "map: Pool of slices", "pool of phases"}
    assert ("producers in turns" in taken) == (precision == "fp16")


@BUILDS
@pytest.mark.parametrize(
    ("graph", "size", "paths"),
    [
        (like_nnunet(2), (2, 12, 20), {"import", "norm from totals"}),
        (like_nnunet(3), (1, 4, 8, 8), {"split-K"}),
        (like_efficientnet(), (2, 12, 20), {"gate", "delivery"}),
    ],
    ids=["norms", "volume", "gate"],
)
def test_a_network_in_one_launch_matches_numpy(hopper, family, precision, graph, size, paths):
    engine = OpenCLEngine(graph, hopper(132), precision, families=[family], guarded=True)
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 2), np.uint8)
    plan = engine.planner.tuned(pixels.shape, pixels.dtype, JOB)
    assert [launch.family for launch in plan.launches] in ([family], [family, "plain"])
    assert paths <= plan.paths[family]
    expected, tolerance = NumpyEngine(graph).run(pixels, JOB), TOLERANCE[precision]
    assert measure(engine.run(pixels, JOB), expected).passes(tolerance)
    mask = engine.run(pixels, JOB._replace(threshold=0.5))
    assert not wrong_pixels(mask, expected, 0.5, tolerance * np.abs(expected).max())


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize(
    ("classes", "threshold", "window"),
    [
        (1, None, Window(3, 5, 36, 52)),
        (1, 0.5, None),
        (3, 0.5, Window(0, 1, 40, 59)),
        (11, 0.5, Window(9, 0, 31, 60)),
    ],
)
def test_what_is_delivered_is_what_is_exported(hopper, monkeypatch, precision, classes, threshold, window):
    monkeypatch.setattr(transfers, "LEAST_PARCELS", 1)  # so that a thread has several turns
    net = RandomGraph(2)
    logits = net.conv(net.input, classes)
    if classes == 1:
        net.add(ops.Activation("sigmoid"), logits)
    engine = OpenCLEngine(net.graph(), hopper(3), precision, families=["wgmma"], guarded=True)
    pixels = np.random.default_rng(0).integers(0, 256, (3, 40, 60, 2), np.uint8)
    outbox = np.zeros(1 << 14, np.complex128).view(np.uint8)
    with engine.bound(pixels.shape, pixels.dtype, JOB._replace(threshold=threshold, window=window)) as bound:
        index = [arg is OUTBOX for arg in bound.plan.launches[0].args].index(True)
        bound.kernels[0][0].set_arg(index, np.uint64(outbox.ctypes.data))
        exported, parcel = bound.run(pixels).ravel(), bound.plan.parcel
    assert len(set(exported)) > 1
    np.testing.assert_allclose(outbox[4096:].view(exported.dtype)[: len(exported)], exported, 1e-6)
    assert outbox[:4096].tobytes().rstrip(b"\0") == b"\1" * -(-len(exported) // parcel)
    assert not outbox[4096 + exported.nbytes + 15 :].any()


def run_in_launches(graph, device, precision, size):
    """The plan, after a check of its result."""
    engine = OpenCLEngine(graph, device, precision, families=["wgmma"], guarded=True)
    pixels = np.random.default_rng(0).integers(0, 256, (*size, graph.input_channels), np.uint8)
    assert measure(engine.run(pixels, JOB), NumpyEngine(graph).run(pixels, JOB)).passes(TOLERANCE[precision])
    return engine.planner.tuned(pixels.shape, pixels.dtype, JOB)


@pytest.mark.parametrize(("precision", "size"), [("fp16", (2, 9, 20)), ("fp32", (1, 3, 6, 10))])
def test_a_dense_block_is_one_launch(hopper, precision, size):
    grown(net := RandomGraph(2, rank=len(size) - 1), layers=12, last=5)
    plan = run_in_launches(net.graph(), hopper(5), precision, size)
    assert [launch.family for launch in plan.launches] == ["wgmma", "plain"]
    assert "concatenation in place" in plan.paths["wgmma"]


@pytest.mark.parametrize("seed", range(8))
def test_concatenations_that_share_parts_match_numpy_wherever_launches_end(hopper, monkeypatch, seed):
    rng, net = np.random.default_rng(seed), RandomGraph(8)
    monkeypatch.setattr(launches, "MOST_VISIBLE", rng.choice([3, 4, 10]))
    monkeypatch.setattr(launches, "MOST_PRODUCTS", rng.choice([2e5, 1e10]))
    tensors = [net.input, net.conv(net.input, 16)]
    for _ in range(5):
        parts = tensors[:4] if rng.random() < 0.3 else rng.choice(tensors, rng.integers(2, 4)).tolist()
        joined = net.add(ops.Concat(), *parts, *tensors[-1:] * int(rng.integers(2)))
        squared = net.add(ops.Binary("multiply"), joined, net.add(ops.Activation("tanh"), joined))
        tensors += joined, net.conv(squared, rng.choice([8, 8, 16, 5]), (1, 1))
    net.conv(net.add(ops.Concat(), *tensors[3::2]), 2)
    assert "wgmma" in run_in_launches(net.graph(), hopper(3), "fp32", (2, 10, 12)).paths


def like_resnet():
    net = RandomGraph(2)
    skip = net.relu(net.conv(net.input, 128, (1, 1)))
    net.conv(net.relu(net.add(ops.Binary("add"), net.conv(skip, 128), skip)), 3, (1, 1))
    return net.graph()


def with_a_large_record():
    """A kernel this dilated is cut into many segments."""
    net = RandomGraph(2, rank=3)
    x = net.conv(normed(net, net.conv(net.input, 16, (1, 1, 1))), 16, (5, 3, 3), dilation=(1, 24, 24))
    net.conv(net.relu(net.conv(x, 8, dilation=(1, 9, 9))), 1, (1, 1, 1))
    return net.graph()


@BUILDS
@pytest.mark.parametrize(
    ("graph", "size", "wanted", "path"),
    [
        (like_resnet(), (1, 12, 10), {"alternate": 1, "height": 16, "splits": 2}, "alternate stages"),
        (like_resnet(), (1, 12, 10), {"wide": 1, "turns": 2, "splits": 1}, "import"),
        (like_nnunet(2), (1, 12, 20), {"alternate": 1, "height": 8, "turns": 2}, "alternate stages"),
        (like_nnunet(2), (1, 12, 36), {"alternate": 0, "turns": 1}, "import"),
        (with_a_large_record(), (1, 2, 4, 30), {"splits": 1, "alternate": 0}, "large record"),
    ],
    ids=["alternate and split", "wide in turns", "alternate with norms", "one crew", "large record"],
)
def test_every_way_to_share_a_tile_matches_numpy(hopper, family, precision, graph, size, wanted, path):
    engine = OpenCLEngine(graph, hopper(132), precision, families=[family], guarded=True)
    (chosen,) = engine.planner.families
    chosen.setting = lambda block: max(chosen.variants(block), key=lambda v: len(v.items() & wanted.items()))
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 2), np.uint8)
    assert path in engine.planner.tuned(pixels.shape, pixels.dtype, JOB).paths[family]
    assert measure(engine.run(pixels, JOB), NumpyEngine(graph).run(pixels, JOB)).passes(TOLERANCE[precision])


def random_decoder(seed):
    """A convolution of sources that are grown in any way, and a size for it."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    net = RandomGraph(2, seed, rank := pick(2, 3, 3))
    sources = []
    for kind in ["nearest", *pick((), ("skip",), ("skip", "transposed"), ("nearest",))]:
        x, factors = net.conv(net.input, pick(3, 8, 20, 40), (1,) * rank), (pick(1, 2, 2), 2, 2)[-rank:]
        x = x if kind == "skip" else net.add(ops.Pool(pick("max", "average"), factors, factors), x)
        x = pick(lambda net, x: x, normed)(net, x)
        if kind == "transposed":
            x = net.conv_transpose(x, pick(13, 24), factors, stride=factors)
        sources.insert(pick(0, 2), net.add(ops.Resize("nearest", factors), x) if kind == "nearest" else x)
    kernel = pick(*[(3, 3, 3)] * 4, (1, 3, 3), (1, 1, 1), (2, 2, 2))[-rank:]
    outputs, padding = pick(3, 16, 29, 72), pick("same", "same", (0, 0) * rank)
    x = net.conv(net.add(ops.Concat(), *sources), outputs, kernel, padding=padding)
    if padding == "same" and pick(0, 1):
        x = net.add(ops.Binary("add"), x, net.relu(net.conv(net.input, outputs)))
    pick(RandomGraph.relu, normed)(net, x)
    return net.graph(), (pick(1, 2), *(pick(4, 6), pick(6, 18), pick(8, 20, 38))[-rank:])


@pytest.mark.parametrize("seed", range(12))
def test_a_convolution_of_grown_sources_matches_numpy_in_any_tiling(hopper, seed):
    family, precision = BUILDS.args[1][seed % 3]
    (graph, size), rng = random_decoder(seed), np.random.default_rng(seed)
    engine = OpenCLEngine(graph, hopper(132 if seed % 2 else 2), precision, families=[family], guarded=True)
    (chosen,) = engine.planner.families
    chosen.setting = lambda block: rng.choice(chosen.variants(block))
    pixels = rng.integers(0, 256, (*size, 2), np.uint8)
    assert measure(engine.run(pixels, JOB), NumpyEngine(graph).run(pixels, JOB)).passes(TOLERANCE[precision])


@pytest.mark.parametrize("scale", [(2, 2), (3, 1.5), (0.75, 2)])
def test_a_resize_in_strips_matches_numpy(hopper, scale):
    net = RandomGraph(9)
    net.add(ops.Resize("linear", scale), net.input)
    engine = OpenCLEngine(net.graph(), hopper(1), "fp32", families=["wgmma"], guarded=True)
    pixels = np.random.default_rng(0).integers(0, 256, (1, 23, 50, 9), np.uint8)
    assert "map: Resize" in engine.planner.tuned(pixels.shape, pixels.dtype, JOB).paths["wgmma"]
    assert measure(engine.run(pixels, JOB), NumpyEngine(net.graph()).run(pixels, JOB)).passes(1e-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_an_overflow_is_reported_through_a_relu(hopper, sign):
    net = RandomGraph(2)
    for value in 1e4, sign:
        inputs = net.channels[last := net.nodes[-1].name]
        net.relu(net.add(ops.Conv(np.full((8, inputs, 1, 1), value, "f4"), np.zeros(8, "f4")), last))
    engine = OpenCLEngine(net.graph(), hopper(2), "fp16", families=["wgmma"])
    with pytest.raises(InputError, match="fp16"):
        engine.run(np.full((1, 8, 8, 2), 200, np.uint8), RunSpec())


def test_fp32_loses_no_bits_of_the_weights_that_meet_an_image(hopper):
    """Each filter sums to zero, so on a bright image little but the rounding is left."""
    random, net = np.random.default_rng(0), RandomGraph(3)
    weights = random.standard_normal((16, 3, 7, 7))
    weights = (weights - weights.mean((1, 2, 3), keepdims=True)).astype(np.float32)
    net.add(ops.Conv(weights, np.zeros(16, np.float32), (2, 2)), net.input)
    pixels = random.integers(200, 204, (1, 21, 37, 3), np.uint8)
    patches = np.lib.stride_tricks.sliding_window_view(pixels[0], (7, 7), (0, 1))[::2, ::2]
    exact = np.tensordot(patches.astype(np.float64), weights, ((2, 3, 4), (1, 2, 3)))
    found = OpenCLEngine(net.graph(), hopper(2), "fp32", families=["wgmma"]).run(pixels, RunSpec())
    assert np.abs(found[0] - exact).max() < 2e-5 * np.abs(exact).max()


@pytest.mark.parametrize(
    ("capability", "precision", "general"),
    [((9, 0), "fp16", "wgmma"), ((9, 0), "fp32", "wgmma"), ((8, 6), "fp16", "mma")],
)
def test_the_3x3_kernel_gets_only_networks_that_it_can_run_whole(capability, precision, general):
    hardware = HOPPER._replace(nvidia_capability=capability)

    def families(graph):
        planner = Planner(graph, hardware, precision, choose_families(hardware, precision, None))
        plan = planner.tuned((1, 64, 64, graph.input_channels), np.uint8, JOB)
        return {launch.family for launch in plan.launches} - {"plain"}

    assert families(random_unet(32, 3)) == {f"{general}_3x3"}
    assert families(like_efficientnet()) == families(like_nnunet(2)) == {general}


@pytest.mark.parametrize("graph", [like_efficientnet(), random_unet(32, 2)], ids=["general", "3x3"])
def test_an_image_beyond_the_card_gets_a_plan_that_says_so(graph):
    planner = Planner(graph, HOPPER, "fp16", choose_families(HOPPER, "fp16", None))
    plan = planner.tuned((1, 100_000, 100_000, graph.input_channels), np.float32, RunSpec())
    assert max(plan.assign_slots()[1]) >= 100_000**2 * graph.input_channels * 4


@pytest.mark.parametrize("rank", [2, 3])
def test_a_decoder_that_fits_its_skips_is_one_launch_where_they_fit_already(rank):
    net, twos = RandomGraph(1, rank=rank), (2,) * rank
    skip = net.relu(net.conv(net.input, 16))
    x = net.add(ops.Resize("nearest", twos), net.conv(net.add(ops.Pool("max", twos, twos), skip), 16))
    net.conv(net.add(ops.Concat(), skip, net.add(ops.Pad((0, 0) * rank), x, skip)), 2, (1,) * rank)
    planner = Planner(net.graph(), HOPPER, "fp16", choose_families(HOPPER, "fp16", ["wgmma"]))

    def count(side):
        plan = planner.tuned((1, *[side] * rank, 1), np.uint8, JOB._replace(threshold=0.5))
        return sum(launch.family == "wgmma" for launch in plan.launches)

    assert (count(16), count(17)) == (1, 2)


@BUILDS
@pytest.mark.parametrize(("width", "size"), [(32, (2, 38, 20)), (19, (1, 2, 34))])
def test_a_narrow_layer_pools_in_every_tiling(hopper, family, precision, width, size):
    net = RandomGraph(24)
    conv = net.conv(net.input, width)
    pool = net.add(ops.Pool("max", (2, 2), (2, 2)), net.relu(conv) if width == 32 else conv)
    engine = OpenCLEngine(net.graph(), hopper(132), precision, families=[family], guarded=True)
    x = np.random.default_rng(0).standard_normal((size[0], 24, *size[1:]), np.float32)
    tensors = dict(NumpyEngine(net.graph()).layers(x))
    ((block, chosen),) = engine.planner.steps(net.graph().shapes(Shape(*x.shape)))
    for variant in chosen.variants(block):
        chosen.setting = lambda block, variant=variant: variant
        assert measure(engine.apply_block(block, chosen, tensors)[pool], tensors[pool]).passes(
            TOLERANCE[precision]
        )


def test_fp32_carries_large_values_to_a_clip_within_the_tolerance(hopper):
    net = RandomGraph(16)
    conv = net.conv(net.input, 32, (1, 1))
    net.conv(net.add(ops.Activation("clip", 0, 6), net.add(ops.Binary("maximum"), conv, conv)), 8, (1, 1))
    graph = net.graph()
    graph[conv].op.weights[:] -= graph[conv].op.weights.mean(1, keepdims=True)  # so the offset cancels
    pixels = np.random.default_rng(0).normal(300, 2, (1, 16, 16, 16)).astype(np.float32)
    first, last = (node.op for node in graph if isinstance(node.op, ops.Conv))
    hidden = (pixels.astype(np.float64) @ first.weights[..., 0, 0].T + first.bias).clip(0, 6)
    exact = hidden @ last.weights[..., 0, 0].T + last.bias
    found = OpenCLEngine(graph, hopper(3), families=["wgmma"]).run(pixels, RunSpec())
    assert measure(found, exact).passes(TOLERANCE["fp32"])


def test_a_window_is_not_all_delivered_before_the_whole_image_has_arrived():
    """The host would start its next image while this launch still waits for bytes."""
    net = RandomGraph(2)
    net.conv(net.input, 1)
    planner = Planner(net.graph(), HOPPER, "fp16", choose_families(HOPPER, "fp16", ["wgmma"]))
    launch = planner.tuned((1, 600, 500, 2), np.uint8, JOB._replace(window=Window(0, 0, 8, 8))).launches[0]
    jobs, tables = launch.args[0].values[:-1], launch.args[6].values
    kinds = [tables[16 * job["record"] :][:128].view(records.LAYER)["kind"][0] for job in jobs]
    needed = {len(jobs) - 1 - kinds[::-1].index(records.DELIVER)}
    for index in reversed(range(len(jobs))):
        if index in needed:
            waits = tables.view(np.uint32).reshape(-1, 2)[jobs[index]["waits"] :][: jobs[index]["wait_count"]]
            needed.update(np.flatnonzero(np.isin(jobs["counter"], waits[:, 0])))
    assert max(jobs["partials"][index] for index in needed if kinds[index] == records.IMPORT) == 600 * 500 * 2
