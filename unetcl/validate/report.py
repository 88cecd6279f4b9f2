"""A comparison as one HTML page, with no script and no outside file. Every name in it is escaped."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unetcl import __version__
from unetcl.backends.engine import FLOOR
from unetcl.files import replacing
from unetcl.graph.shape import Array
from unetcl.validate import pictures
from unetcl.validate.compare import Check, Comparison, Value

_START = '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="generator" content="unetcl">\n'
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_COLOURS = "#2f7ed8", "#e08a00", "#1fa187", "#9a6fd0", "#8c8c8c", "#c76d9e", "#8a9a1b"
_CHANNELS_SHOWN = 4


def is_replaceable(path: Path) -> bool:
    """Whether the path is free, empty, or an earlier report."""
    if not path.exists():
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_START)) in (b"", _START.encode())


class _Layer(NamedTuple):
    features: dict[int, str]  # by channel
    gaps: dict[str, Array]  # for each side: the largest difference over the channels and slices, shrunk


class Report:
    """Collects pictures while the tensors stream past, then writes the page."""

    def __init__(self) -> None:
        self._layers: dict[str, _Layer] = {}

    def add_layer(self, name: str, expected: Value, found: Mapping[str, Value]) -> None:
        if isinstance(expected, str) or expected.ndim not in (4, 5) or not expected.size:
            return
        with np.errstate(all="ignore"):
            planes = pictures.middle_slice(expected[0], 3)
            liveliest = np.argsort(-planes.std((1, 2), np.float32), kind="stable")[:_CHANNELS_SHOWN]
            gaps = {
                label: pictures.shrink(
                    np.abs(np.subtract(value, expected, dtype=np.float32)).max(
                        tuple(range(expected.ndim - 2))
                    ),
                    pictures.MAP_SIZE,
                )
                for label, value in found.items()
                if not isinstance(value, str) and value.shape == expected.shape
            }
            peak = max(float(np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max()), FLOOR)
            features = {int(c): pictures.feature_map(planes[c]) for c in sorted(liveliest)}
            self._layers[name] = _Layer(features, {label: gap / peak for label, gap in gaps.items()})

    def write(self, result: Comparison, path: Path) -> None:
        with replacing(path) as temporary:
            temporary.write_bytes((_START + "\n".join(self._page(result))).encode(errors="replace"))

    def _page(self, result: Comparison) -> Iterator[str]:
        anchors = {name: f"layer-{number}" for number, name in enumerate(result.shapes)}
        yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
        yield f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        yield f"<title>{escape(result.title)}</title>"
        yield f"<style>{Path(__file__).with_suffix('.css').read_text(encoding='utf-8')}</style>"
        yield f"<h1>{escape(result.title)}</h1>"
        first = result.first_failure
        link = f' <a href="#{anchors[first.layer]}">Go to it</a>' if first else ""
        yield f'<p class="verdict {_word(result.passed)}">{escape(result.verdict())}{link}</p>'
        isolated = " Each kernel ran on the reference's input." if result.isolated else ""
        yield f'<p class="hint">Reference: {escape(result.reference)}.{isolated}'
        yield f"An error is max|a − b| / max|b|. Written by unetcl {__version__}.</p>"
        yield from (f"<p>{escape(note)}</p>" for note in result.notes)
        yield _summary(result)
        yield from _masks(result)
        yield "<h2>Error by depth</h2>"
        yield from _chart(result, anchors)
        scale = pictures.heat_colours(np.geomspace(10.0**-pictures.HEAT_DECADES, 2, 160)[None], 1.0)
        yield (
            "<h2>Layers</h2><p class=\"hint\">The reference's liveliest channels, then each pixel's largest "
            f'error: <img class="scale" alt="colour scale" src="{pictures.data_url(scale)}"> from a '
            "ten-thousandth of the tolerance up to it, and red beyond. A volume shows its middle slice, "
            "and the errors of all slices.</p>"
        )
        for name, anchor in anchors.items():
            yield from self._section(name, anchor, result)
        yield "</html>\n"

    def _section(self, name: str, anchor: str, result: Comparison) -> Iterator[str]:
        checks = [check for check in result.checks if check.layer == name]
        style = "" if all(check.passed for check in checks) else ' class="fail"'
        shape = "×".join(map(str, result.shapes[name]))
        yield f'<section id="{anchor}"><h3{style}>{escape(name)} <small>{shape}</small></h3>'
        if layer := self._layers.get(name):
            figures = [_figure(url, f"channel {channel}") for channel, url in layer.features.items()]
            for check in checks:
                if check.side in layer.gaps:
                    heat = pictures.heat_colours(layer.gaps[check.side], check.tolerance)
                    figures.append(_figure(pictures.data_url(heat), f"error of {check.side}"))
            yield f'<div class="pictures">{"".join(figures)}</div>'
        headers = (
            "Compared",
            "Largest error",
            "Mean error",
            f"At {result.axes.replace(',', ', ')}",
            "Found",
            "Expected",
            "Tolerance",
        )
        yield _table(headers, ((_cells(check), check.passed) for check in checks)) + "</section>"


def _word(passed: bool) -> str:
    return "pass" if passed else "fail"


def _figure(url: str, caption: str) -> str:
    text = escape(caption)
    return f'<figure><img alt="{text}" src="{url}"><figcaption>{text}</figcaption></figure>'


def _table(headers: Sequence[str], rows: Iterable[tuple[Sequence[object], bool]]) -> str:
    """Each row ends on whether it passed."""
    lines = ["".join(f"<th>{header}</th>" for header in [*headers, "Result"])]
    for cells, passed in rows:
        verdict = f'<td class="{_word(passed)}">{_word(passed)}</td>'
        lines.append("".join(f"<td>{escape(str(cell))}</td>" for cell in cells) + verdict)
    return f'<div class="scroll"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


def _cells(check: Check) -> list[str]:
    error, mean, position, found, expected, _, problem = check.difference
    errors = [problem, ""] if problem else [f"{error:.1e}", f"{mean:.1e}"]
    place = (
        [", ".join(map(str, position)), f"{found:.7g}", f"{expected:.7g}"] if position and error else [""] * 3
    )
    return [check.side, *errors, *place, f"{check.tolerance:.1e}"]


def _summary(result: Comparison) -> str:
    sides, rows = {side.label: f"{side.description}, {side.precision}" for side in result.sides}, []
    for label, checks in result.columns.items():
        worst = max(checks, key=lambda check: (not check.passed, check.difference.error))
        failed = sum(not check.passed for check in checks)
        rows.append(
            ([label, sides.get(label, ""), len(checks), failed, _cells(worst)[1], worst.layer], not failed)
        )
    return _table(["Compared", "Device", "Tensors", "Failed", "Worst error", "In layer"], rows)


def _masks(result: Comparison) -> Iterator[str]:
    yield "<h2>Image and masks</h2>"
    figures = (
        []
        if result.image is None
        else [_figure(pictures.input_picture(pictures.middle_slice(result.image, 3)), "input")]
    )
    for number, (label, mask) in enumerate(result.masks.items()):
        figures.append(_figure(pictures.mask_picture(pictures.middle_slice(mask, 2)), f"mask of {label}"))
        if number:
            expected = next(iter(result.masks.values()))
            caption = f"{label}: {np.count_nonzero(mask != expected)} pixels differ"
            figures.append(_figure(pictures.mask_difference(mask, expected), caption))
    yield f'<div class="pictures large">{"".join(figures)}</div>'
    if result.mask_checks:
        rows = (([check.side, check.against, check], check.passed) for check in result.mask_checks)
        yield _table(["Mask", "Against", "Pixels"], rows)


def _chart(result: Comparison, anchors: Mapping[str, str]) -> Iterator[str]:
    """Errors on a log scale. Zero lies on the lower edge, and a NaN or a missing dump on the upper."""
    limits = sorted({side.tolerance for side in result.sides if side.tolerance > 0})
    errors = [check.difference.error for check in result.checks if 0 < check.difference.error < math.inf]
    low, high = -9, min(math.floor(math.log10(max([*errors, *limits, 1e-8]))) + 1, 3)
    depth = {name: number for number, name in enumerate(anchors)}

    def x(number: int) -> float:
        return round(56 + 1110 * number / max(len(depth) - 1, 1), 1)

    def y(error: float) -> float:
        return round(270 - 258 * (min(math.log10(max(error, 10.0**low)), high) - low) / (high - low), 1)

    yield '<div class="scroll"><svg viewBox="0 0 1180 310" role="img" aria-label="Error by depth">'
    for power in range(low, high + 1):
        at, label = y(10.0**power), f"{'≤' * (power == low)}1e{power}"
        yield f'<path d="M56 {at}H1166" stroke="#8883"/>'
        yield f'<text x="48" y="{at + 4}" text-anchor="end">{label}</text>'
    for number in range(0, len(depth), max(len(depth) // 12, 1)):
        yield f'<text x="{x(number)}" y="290" text-anchor="middle">{number}</text>'
    yield '<text x="611" y="307" text-anchor="middle">layer; a point leads to its pictures</text>'
    for limit in limits:
        yield f'<path d="M56 {y(limit)}H1166" stroke="#e5484d" stroke-dasharray="6 4"/>'
        yield f'<text x="60" y="{y(limit) - 5}">tolerance {limit:g}</text>'
    keys = []
    for number, (label, checks) in enumerate(result.columns.items()):
        colour = _COLOURS[number % len(_COLOURS)]
        points = [(x(depth[check.layer]), y(check.difference.error)) for check in checks]
        yield f'<polyline fill="none" stroke="{colour}" points="{" ".join(f"{a},{b}" for a, b in points)}"/>'
        for check, (a, b) in zip(checks, points, strict=True):
            look = f'r="3" fill="{colour}"' if check.passed else f'r="4.5" fill="#e5484d" stroke="{colour}"'
            title = escape(f"{check.layer}, {label}: {check.difference}")
            yield f'<a href="#{anchors[check.layer]}">'
            yield f'<circle cx="{a}" cy="{b}" {look}><title>{title}</title></circle></a>'
        keys.append(f'<span class="key"><i style="background:{colour}"></i>{escape(label)}</span>')
    yield f"</svg></div><p>{' '.join(keys)}</p>"
