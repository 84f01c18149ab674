"""`qstrong report`: the certified accuracy of saved runs. This module does not import PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.ticker import MaxNLocator

from qstrong.exceptions import InvalidParameterError
from qstrong.reporting import AccuracyCurve, read_curves, render_comparison_page
from qstrong.smoothing.target_radii import check_radii
from qstrong.utils.io import redact_path, write_atomically
from qstrong.utils.messages import format_items
from qstrong.workflows.outputs.formats import is_comparison_page
from qstrong.workflows.outputs.policy import OverwritePolicy


@dataclass(frozen=True)
class Comparison:
    """Certified-accuracy curves, and the radii at which to tabulate them."""

    curves: Sequence[AccuracyCurve]
    radii: Sequence[float]


def compare_runs(
    paths: Sequence[Path],
    radii: Sequence[float] | None,
    output_path: Path | None,
    force: bool = False,
    names: Sequence[str] = (),
) -> Comparison:
    """Read the certificates in `paths`, and write an HTML page to `output_path` unless it is None.

    `names` holds one name per path, or one string of them separated by commas. By default they come from the paths.
    """
    names = _parse_names(names, len(paths)) if names else [_get_unique_name(path, paths) for path in paths]
    policy = OverwritePolicy(paths, force)
    if output_path is not None:
        policy.check_file(output_path, is_comparison_page)
    curves = [curve for path, name in zip(paths, names, strict=True) for curve in read_curves(path, name)]
    radii = check_radii(_select_default_radii(curves) if radii is None else radii)
    if output_path is not None:
        page = render_comparison_page(curves, radii)
        policy.check_file(output_path, is_comparison_page)
        write_atomically(output_path, page)
    return Comparison(curves, radii)


def _parse_names(values: Sequence[str], path_count: int) -> list[str]:
    parts = values[0].split(",") if len(values) == 1 and path_count > 1 else values
    names = [" ".join(part.split()) for part in parts]
    if len(names) != path_count or len(set(names) - {""}) != path_count:
        raise InvalidParameterError(
            f"--names must give a different name to each of the {path_count} path(s), not {format_items(names)}. "
            "Separate the names with commas, or repeat --names."
        )
    return names


def _select_default_radii(curves: Sequence[AccuracyCurve]) -> list[float]:
    """Return the target radii of the early-stopped curves or, without any, round values up to the largest radius."""
    if target_radii := [radius for curve in curves for radius in curve.target_radii or ()]:
        return target_radii
    largest_radius = max(curve.largest_correct_radius for curve in curves)
    ticks = np.array(MaxNLocator(10, steps=[1, 2.5, 5, 10]).tick_values(0, max(largest_radius, 1e-9)))
    return [0, *ticks[ticks <= largest_radius].round(12)]


def _get_unique_name(path: Path, all_paths: Sequence[Path]) -> str:
    """Shorten `path` to the minimum number of trailing components that distinguish it in `all_paths`."""
    other_paths = [other for other in all_paths if other.resolve() != path.resolve()]
    for component_count in range(1, len(path.absolute().parts)):
        name = _shorten_path(path, component_count)
        if all(_shorten_path(other, component_count) != name for other in other_paths):
            return name
    return redact_path(path)


def _shorten_path(path: Path, component_count: int) -> str:
    return "/".join(Path(redact_path(path, component_count)).parts[-component_count:]) or "."
