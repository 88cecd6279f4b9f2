"""Live modules and TorchScript, against what PyTorch computes for them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import unetcl
from unetcl.cli import main
from unetcl.formats.open import open_model
from unetcl.formats.pytorch import Trust
from unetcl.graph import ops
from unetcl.validate.package_test import check_package

torch = pytest.importorskip("torch")
pytest.importorskip("onnx")
nn, functional = torch.nn, torch.nn.functional
RAW = {"device": "numpy", "preprocess": "none", "activation": "none"}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Around(nn.Module):
    """A convolution, and then a function of its result and of any other layers."""

    def __init__(self, function, *layers, conv=nn.Conv2d):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.function, self.layers = conv(2, 4, 3, padding=1), function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(self.first(x), *self.layers)


class ConvNextUnet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.spatial = nn.Conv2d(2, 6, 2, 2), nn.Conv2d(6, 6, 7, padding=3, groups=6)
        self.mix = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 24), nn.GELU(), nn.Linear(24, 6))
        self.gain, self.head = nn.Parameter(torch.rand(6)), nn.Conv2d(8, 3, 3, padding=1)

    def forward(self, image):
        x = self.stem(image)
        x = x + (self.gain * self.mix(self.spatial(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        return self.head(torch.cat([functional.interpolate(x, image.shape[2:], mode="bilinear"), image], 1))


class Change(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Conv2d(2, 3, 3, padding=1), nn.Conv2d(1, 3, 3, padding=1)

    def forward(self, before, after):
        return (self.before(before) - self.after(after)).abs()


class Skips(nn.Module):
    """Keeps a list, which scripting keeps too."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([nn.Conv2d(2, 2, 3, 2, 1), nn.Conv2d(2, 2, 3, 2, 1)])

    def forward(self, x):
        skips = []
        for layer in self.down:
            skips.append(x)
            x = layer(x).relu()
        while len(skips) > 0:
            x = functional.interpolate(x, scale_factor=2.0, mode="bilinear") + skips.pop()
        return x


def pixels(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def assert_matches(model, module, size, channels=(2,)):
    image = pixels(*size, sum(channels))
    with torch.no_grad():
        expected = module(*torch.from_numpy(image).movedim(-1, 0)[None].split(channels, 1))[0].movedim(0, -1)
    found = model.predict(image)
    assert found.shape == expected.shape
    assert np.abs(found - expected.numpy()).max() < 1e-4 * expected.abs().max()


def pyramid(x):
    cells = [functional.adaptive_avg_pool2d(x, n) for n in (1, 3)] + [
        functional.adaptive_max_pool2d(x, (2, 5))
    ]
    return torch.cat([functional.interpolate(y, x.shape[2:], mode="bicubic") for y in cells], 1)


def style(x):
    vector = functional.avg_pool2d(x, (x.shape[-2], x.shape[-1]))
    return x + vector / torch.sum(vector**2, dim=1, keepdim=True) ** 0.5


def coordinate_attention(x, shared):
    rows, columns = (functional.adaptive_avg_pool2d(x, size) for size in ((None, 1), (1, None)))
    rows, columns = shared(torch.cat([rows, columns.transpose(2, 3)], 2)).split(x.shape[2:], 2)
    return x * rows.sigmoid() * columns.transpose(2, 3).sigmoid()


def siamese(x, shared):
    before, after = shared(torch.cat([x[:, :2], x[:, 2:]])).chunk(2)
    return before - after


MODULES = {
    "coordinate_attention": lambda: Around(
        coordinate_attention, nn.Sequential(nn.Conv2d(4, 4, 1), nn.GELU())
    ),
    "strips": lambda: Around(lambda x: x.amax(2, keepdim=True).expand_as(x) + x.amin(3, keepdim=True)),
    "one_mean_after_another": lambda: Around(lambda x: x * x.mean(-1).mean(-1)[..., None, None]),
    "siamese": lambda: Around(siamese, nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.CELU())),
    "convnext": ConvNextUnet,
    "pyramid": lambda: Around(pyramid),
    "style": lambda: Around(style),
    "size_as_a_number": lambda: Around(lambda x: x * functional.avg_pool2d(x, [int(n) for n in x.shape[2:]])),
    "own_statistics": lambda: Around(lambda x, norm: norm(x), nn.BatchNorm2d(4, track_running_stats=False)),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_is_matched_at_its_shape_and_at_another(name, capfd):
    module = MODULES[name]().eval()
    model = unetcl.from_torch(module, (2, 12, 16), **RAW)
    assert capfd.readouterr().out == ""
    for size in (12, 16), (21, 14):
        assert_matches(model, module, size)


@pytest.mark.parametrize("name", ["convnext", "coordinate_attention"])
def test_a_module_on_opencl_once_saved(name, device, tmp_path):
    module = MODULES[name]()
    unetcl.from_torch(module, (2, 12, 16), **RAW).save(tmp_path / "model")
    assert_matches(unetcl.load(tmp_path / "model", device=device), module, (12, 16))


def test_pools_of_whole_rows_in_a_file_of_fixed_size_stay_whole(tmp_path):
    module = MODULES["coordinate_attention"]()
    torch.onnx.export(module, (torch.rand(1, 2, 12, 16),), tmp_path / "model.onnx", dynamo=False)
    assert_matches(unetcl.load(tmp_path / "model.onnx", **RAW), module, (21, 14))


def test_shrinking_by_area_follows_the_size():
    def blocky(x):
        return functional.interpolate(functional.interpolate(x, scale_factor=0.5, mode="area"), x.shape[2:])

    module = Around(blocky)
    assert_matches(unetcl.from_torch(module, (2, 12, 16), **RAW), module, (20, 6))


@pytest.mark.parametrize(
    ("function", "kernel"),
    [
        (lambda x, conv: conv(torch.cat([x, -x], 2)).chunk(2, 2)[0], 3),  # it reads across the seam
        (lambda x, conv: conv(torch.cat([x, -x], 2))[:, :, 2:10], 1),
    ],
)
def test_joined_tensors_whose_parts_mix_are_refused(function, kernel, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(unetcl.ModelError, match="the parts do not stay apart"):
        unetcl.from_torch(Around(function, nn.Conv2d(4, 4, kernel, padding=kernel // 2)), (2, 8, 9))


def test_a_volume():
    module = Around(
        lambda x, up: up(functional.max_pool3d(x, (1, 2, 2))),
        nn.ConvTranspose3d(4, 2, (1, 2, 2), (1, 2, 2)),
        conv=nn.Conv3d,
    )
    assert_matches(unetcl.from_torch(module, (2, 3, 4, 6), **RAW), module, (5, 8, 6))


def test_two_inputs_are_consecutive_channels():
    module = Change()
    assert_matches(unetcl.from_torch(module, [(2, 8, 9), (1, 8, 9)], **RAW), module, (8, 9), (2, 1))
    with pytest.raises(unetcl.InputError, match="one shape for each of its inputs"):
        unetcl.from_torch(module, (3, 8, 9))


def test_outputs_keep_their_names_and_a_final_argmax_is_left_out():
    module = Around(lambda x: {"mask": x.argmax(1), "edges": [x[:, :1].sigmoid()], "class": x.mean((2, 3))})
    assert unetcl.from_torch(module, (2, 8, 9), **RAW).outputs == {
        "mask": slice(0, 4),
        "edges.0": slice(4, 5),
    }


def test_a_module_in_training_mode_is_read_for_inference_and_left_as_it_was():
    module = Around(lambda x, norm, drop: drop(norm(x)), nn.BatchNorm2d(4), nn.Dropout()).double()
    for kind in torch.float64, torch.float32:
        model = unetcl.from_torch(module.to(kind), (2, 8, 9), **RAW)
        assert all(layer.training for layer in module.modules())
        assert module.first.weight.dtype == kind
    assert_matches(model, module.eval(), (8, 9))


def test_a_batch_norm_that_alone_is_in_training_mode_stays_so(caplog):
    module = Around(lambda x, norm: norm(x), nn.BatchNorm2d(4)).eval()
    norm = module.layers[0].train()
    model = unetcl.from_torch(module, (2, 8, 9), **RAW)
    assert not norm.running_mean.any()
    assert "own statistics" in caplog.text
    assert_matches(model, module, (8, 9))


def test_a_module_that_a_trace_cannot_follow_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)  # spares the slow exporter
    with pytest.raises(unetcl.ModelError, match="differs from PyTorch's"):
        unetcl.from_torch(Around(lambda x: x / x[0, 0, 0, 0].item()), (2, 8, 9))


@pytest.mark.parametrize(
    ("module", "shape", "message"),
    [
        ({"weight": 1}, (2, 8, 9), "load the state dict into it"),
        (None, (1, 2, 8, 9), "does not run on an input of 1×1×2×8×9.*no batch axis"),
        (None, (8, 9), r"must be \(channels, height, width\)"),
        (None, [(2, 8, 9), (2, 4, 4)], "differ only in their channels"),
        (None, "2x8x9", "The shape is"),
    ],
)
def test_wrong_arguments_say_what_is_needed(module, shape, message):
    with pytest.raises(unetcl.InputError, match=message):
        unetcl.from_torch(module or Around(torch.relu), shape)


def test_a_saved_model_runs_with_its_options_and_without_pytorch(tmp_path):
    module = ConvNextUnet()
    unetcl.from_torch(module, (2, 12, 16), **RAW).save(tmp_path / "model")
    assert_matches(unetcl.load(tmp_path / "model", device="numpy"), module, (12, 16))
    script = """import sys; sys.modules.update(torch=None, onnx=None)
import numpy, unetcl
assert unetcl.load(sys.argv[1], device="numpy").predict(numpy.ones((12, 16, 2), "f4")).shape == (12, 16, 3)"""
    root = Path(unetcl.__file__).parents[1]
    subprocess.run([sys.executable, "-c", script, tmp_path / "model"], check=True, cwd=root)


def extract(*arguments):
    return CliRunner().invoke(main, ["extract-weights", *map(str, arguments)])


def test_torchscript_is_converted_only_when_trusted(tmp_path, monkeypatch):
    module, path, folder = ConvNextUnet(), tmp_path / "traced.pt", tmp_path / "model"
    torch.jit.trace(module, torch.rand(1, 2, 12, 16)).save(path)
    with monkeypatch.context() as patch:
        patch.setattr(torch.jit, "load", lambda *_, **__: pytest.fail("its code was loaded"))
        with pytest.raises(unetcl.ModelError, match=r"extract-weights .*traced\.pt --trust-code --size HxW"):
            unetcl.load(path)
        assert "--trust-code" in extract(path, "-o", folder).stderr
        assert "--size HxW" in extract(path, "--trust-code", "-o", folder).stderr
    assert "one number is too few" in extract(path, "--trust-code", "--size", "16", "-o", folder).stderr
    assert "Give a --size" in extract(path, "--trust-code", "--size", "4x4x4", "-o", folder).stderr
    assert extract(path, "--trust-code", "--size", "12x16", "-o", folder).exit_code == 0
    assert_matches(unetcl.load(folder, **RAW), module, (21, 14))
    assert any(isinstance(node.op, ops.ChannelNorm) for node in open_model(folder).graph)


def test_a_script_with_lists_and_loops_is_unrolled(tmp_path):
    pytest.importorskip("onnxscript")
    module, path = Skips(), tmp_path / "script.pt"
    torch.jit.script(module).save(path)
    assert extract(path, "--trust-code", "--size", "8x12", "-o", tmp_path / "model").exit_code == 0
    assert_matches(unetcl.load(tmp_path / "model", **RAW), module, (16, 8))


def test_a_trace_that_only_the_newer_exporter_takes_is_converted():
    pytest.importorskip("onnxscript")
    module = Around(lambda x: functional.interpolate(x, (2 * x.shape[2], 18), mode="nearest-exact"))
    traced = torch.jit.trace(module, torch.rand(1, 2, 8, 9))
    assert_matches(unetcl.from_torch(traced, (2, 8, 9), **RAW), module, (8, 9))


@pytest.mark.parametrize(
    ("returned", "names"),
    [(lambda x: [x, -x], ["output_0", "output_1"]), (lambda x: {"out": x, "aux": -x}, ["out", "aux"])],
)
def test_torchscript_may_return_a_list_or_a_dictionary(returned, names, tmp_path):
    module = Around(returned)
    torch.jit.trace(module, torch.rand(1, 2, 8, 9), strict=False).save(tmp_path / "traced.pt")
    model = unetcl.from_torch(torch.jit.load(tmp_path / "traced.pt"), (2, 8, 9), **RAW)
    assert list(model.outputs) == names
    assert_matches(model, lambda x: torch.cat([module.first(x), -module.first(x)], 1), (5, 7))


def test_a_program_saved_by_torch_export_converts_as_its_message_says(tmp_path):
    module = Around(torch.relu)
    torch.export.save(torch.export.export(module, (torch.rand(1, 2, 8, 9),)), tmp_path / "model.pt2")
    with pytest.raises(unetcl.ModelError, match=r"from_torch\(torch\.export\.load"):
        unetcl.load(tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    assert_matches(unetcl.from_torch(loaded, (2, 8, 9), **RAW), module, (8, 9))


def test_without_pytorch_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(unetcl.ModelError, match=r"unetcl\[torch\]"):
        unetcl.from_torch(None, (2, 8, 9))


def test_a_package_of_torchscript_is_converted_only_when_trusted(tmp_path):
    package = Path(__file__).parents[1] / "data" / "bioimageio" / "torchscript.zip"
    with pytest.raises(unetcl.ModelError, match=r"extract-weights .*torchscript\.zip --trust-code$"):
        unetcl.load(package)
    source = open_model(package, trust=Trust())
    assert check_package(source)["match"]
    with pytest.raises(unetcl.ModelError, match="--trust-code"):  # no cache remembers the trust
        unetcl.load(package)


@pytest.mark.parametrize("axes", ["byxc", "cyx"])
def test_a_package_of_torchscript_is_called_on_its_own_axes_at_its_tests_size(axes, tmp_path):
    class Moved(Around):
        def forward(self, x):
            if axes == "cyx":
                return super().forward(x[None])[0]
            return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    module = Moved(lambda x: functional.interpolate(functional.max_pool2d(x, 2), scale_factor=2.0))
    x = torch.from_numpy(pixels(*({"b": 1, "c": 2, "y": 6, "x": 8}[axis] for axis in axes)))
    torch.jit.trace(module, x).save(tmp_path / "weights.pt")
    np.save(tmp_path / "in.npy", x)
    np.save(tmp_path / "out.npy", module(x).detach())
    shape = {"min": [1 + (axis == "c") for axis in axes], "step": [int(axis in "yx") for axis in axes]}
    description = {
        "format_version": "0.4.9",
        "inputs": [{"name": "in", "axes": axes, "shape": shape}],
        "outputs": [{"name": "out", "axes": axes, "shape": {"reference_tensor": "in"}}],
        "test_inputs": ["in.npy"],
        "test_outputs": ["out.npy"],
        "weights": {"torchscript": {"source": "weights.pt"}},
    }
    (tmp_path / "rdf.yaml").write_text(json.dumps(description))
    assert check_package(open_model(tmp_path, trust=Trust()))["match"]


def test_the_documented_wrapper_gives_the_modules_logits():
    page = (Path(__file__).parents[2] / "docs" / "pytorch.md").read_text(encoding="utf-8")
    names, module = {"torch": torch, "unetcl": unetcl}, ConvNextUnet()
    exec(page[page.index("class Unetcl") :].partition("```")[0], names)
    x = torch.from_numpy(40 * pixels(3, 2, 8, 10))
    torch.testing.assert_close(
        names["Unetcl"](module, (2, 8, 10), device="numpy")(x), module(x), atol=1e-3, rtol=0
    )
