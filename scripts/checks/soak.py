"""Runs many images of changing sizes through one model, and checks that nothing builds up or drifts.

    python scripts/checks/soak.py --device gpu --count 10000

Fails if the process or the device's buffers grow after the first fifth, or an output changes by one bit.
"""

import zlib
from pathlib import Path

import click
import numpy as np

import unetcl
from unetcl.memory import resident_bytes

NARROW = Path(__file__).resolve().parents[2] / "tests" / "data" / "zf_unet" / "narrow_weights.h5"
SLACK = 1.03  # the allocator's own ups and downs


@click.command(help=__doc__)
@click.option("-w", "--weights", default=str(NARROW), help="[default: the tests' narrow ZF_UNET]")
@click.option("--device", help="[default: the fastest]")
@click.option("--precision", type=click.Choice(["fp32", "fp16"]), default="fp32", show_default=True)
@click.option("--count", type=click.IntRange(min=10), default=10_000, show_default=True)
@click.option("--side", default=160, show_default=True, help="The largest height and width.")
@click.option("--sizes", "variety", default=1000, show_default=True, help="How many to choose from.")
def main(weights: str, device: str | None, precision: str, count: int, side: int, variety: int) -> None:
    model = unetcl.load(weights, device=device, precision=precision)
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (side, side, model.channels), np.uint8)
    sizes = [(side, side), *map(tuple, rng.integers(1, side + 1, (min(variety, count // 10), 2)).tolist())]
    checksums: dict[tuple[int, int], int] = {}
    samples = []
    print(f"{model}, {len(set(sizes)):,} sizes\ninferences  process MiB  device buffers MiB")
    for number in range(1, count + 1):
        height, width = size = sizes[rng.integers(len(sizes)) if number > 1 else 0]
        checksum = zlib.crc32(model.predict(pixels[:height, :width]).tobytes())
        if checksums.setdefault(size, checksum) != checksum:
            raise click.ClickException(f"Inference {number} at {height}×{width} differs from an earlier one.")
        if number % (count // 10) == 0:
            pool = getattr(model._engine, "_pool", None)
            samples.append((resident_bytes(), sum(buffer.size for buffer in pool.buffers) if pool else 0))
            print(f"{number:10,}  {samples[-1][0] / 2**20:11.1f}  {samples[-1][1] / 2**20:18.1f}", flush=True)
    if any(last > SLACK * early for early, last in zip(samples[1], samples[-1], strict=True)):
        raise click.ClickException("Memory has grown.")
    print("Memory is flat, and each input gave the same bits every time.")


if __name__ == "__main__":
    main()
