"""A CT through a full-size nnU-Net folder, file to file: the whole command's time and peak memory.

    python scripts/benchmarks/race_nnunet.py FOLDER --device gpu --precision fp16
    python scripts/benchmarks/race_nnunet.py FOLDER --device cpu --size 192x192x128 --peer nnUNetv2_predict

The network is the zoo's nnunet_3d, with 14 classes and seeded weights, in one fold and without mirroring.
The CT is smooth blobs with noise. FOLDER keeps both. The first run fills the caches, and the quickest of the
others counts. With --peer, that program runs on the same files, and the masks are compared.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import nibabel
import numpy as np

DATASET, TRAINING = "Dataset001_Race", "nnUNetTrainer__nnUNetPlans__3d_fullres"
SPACING = (0.8, 0.8, 1.5)  # of the CT: x, y, z
WIDTHS, CLASSES = (32, 64, 128, 256, 320, 320), 14


def plans(spacing: list[float]) -> dict:
    network = {
        "n_stages": len(WIDTHS),
        "features_per_stage": WIDTHS,
        "conv_op": "torch.nn.modules.conv.Conv3d",
        "kernel_sizes": [[3] * 3] * 6,
        "strides": [[1] * 3] + [[2] * 3] * 5,
        "n_conv_per_stage": [2] * 6,
        "n_conv_per_stage_decoder": [2] * 5,
        "conv_bias": True,
        "norm_op": "torch.nn.modules.instancenorm.InstanceNorm3d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "dropout_op": None,
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    configuration = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": [128] * 3,
        "spacing": spacing[::-1],
        "normalization_schemes": ["CTNormalization"],
        "use_mask_for_norm": [False],
        "architecture": {
            "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
            "arch_kwargs": network,
            "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
        },
    }
    for what, order in ("data", 3), ("seg", 1), ("probabilities", 1):
        options = {"is_seg": what == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        configuration[f"resampling_fn_{what}"] = "resample_data_or_seg_to_shape"
        configuration[f"resampling_fn_{what}_kwargs"] = options
    intensities = {"mean": 100, "std": 250, "percentile_00_5": -900, "percentile_99_5": 1000}
    return {
        "dataset_name": DATASET,
        "plans_name": "nnUNetPlans",
        "image_reader_writer": "SimpleITKIO",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "configurations": {"3d_fullres": configuration},
        "foreground_intensity_properties_per_channel": {"0": intensities},
    }


def write_files(model: Path, scan: Path, size: tuple[int, ...]) -> None:
    import torch
    import zoo

    entry = zoo.ZOO["nnunet_3d"]
    checkpoint = {
        "network_weights": zoo.build(entry).state_dict(),
        "trainer_name": "nnUNetTrainer",
        "init_args": {"configuration": "3d_fullres"},
    }
    (model / "fold_0").mkdir(parents=True, exist_ok=True)
    torch.save(checkpoint, model / "fold_0" / "checkpoint_final.pth")
    labels = {"background": 0} | {f"organ {label}": label for label in range(1, CLASSES)}
    dataset = {"channel_names": {"0": "CT"}, "labels": labels, "file_ending": ".nii.gz"}
    (model / "dataset.json").write_text(json.dumps(dataset))
    scan.parent.mkdir(exist_ok=True)
    values = (2000 * zoo.picture(entry, size=size[::-1])[0, 0] - 1000).short().numpy().T
    nibabel.save(nibabel.Nifti1Image(values, np.diag([*SPACING, 1])), scan)


def timed(command: list, **environment: str) -> tuple[float, float]:
    """Seconds, and the gigabytes of its largest process."""
    start = time.perf_counter()
    process = subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, env=os.environ | environment
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed.")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--size", default="512x512x300", help="of the CT: x, y and z")
    parser.add_argument("--spacing", default="0.9,0.9,1.3", help=f"the model's; the CT's is {SPACING}")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--peer", help="the path of nnUNetv2_predict")
    arguments = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    folder, size = arguments.folder, tuple(map(int, arguments.size.split("x")))
    model, scan = folder / DATASET / TRAINING, folder / arguments.size / "ct_0000.nii.gz"
    results = folder / f"results_{arguments.size}"
    if not scan.exists():  # in a process of its own, whose memory no child then inherits
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(write_files, model, scan, size).result()
    (model / "plans.json").write_text(json.dumps(plans(list(map(float, arguments.spacing.split(","))))))

    command = [sys.executable, "-m", "unetcl", "infer", scan, "-w", model, "-o", results / "unetcl"]
    command += ["--no-tta", "--no-dump", "--device", arguments.device, "--precision", arguments.precision]
    first, *warm = (timed(command) for _ in range(arguments.runs))
    seconds, gigabytes = min(warm or [first])
    windows = json.loads((results / "unetcl" / "run.json").read_text())["image"]["tiles"]
    print(f"unetcl   {seconds:7.2f} s {gigabytes:5.2f} GB  {windows} windows; {first[0]:.2f} s at first")
    if arguments.peer:
        command = [arguments.peer, "-i", scan.parent, "-o", results / "nnunet"]
        command += ["-d", DATASET, "-c", "3d_fullres"]
        command += ["-f", 0, "--disable_tta", "-npp", 0, "-nps", 0, "--disable_progress_bar"]
        command += ["-device", "cpu" if arguments.device == "cpu" else "cuda"]
        peer = timed(command, nnUNet_results=str(folder))
        ours, theirs = (
            nibabel.load(results / name).dataobj for name in ("unetcl/ct_mask.nii.gz", "nnunet/ct.nii.gz")
        )
        print(f"nnU-Net  {peer[0]:7.2f} s {peer[1]:5.2f} GB")
        print(
            f"unetcl is {peer[0] / seconds:.2f} times as fast in {gigabytes / peer[1]:.0%} of the memory; "
            f"{np.equal(ours, theirs).mean():.4%} of the voxels agree"
        )


if __name__ == "__main__":
    main()
