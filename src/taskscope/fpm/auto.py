"""Method "auto": measure the levels, calibrate on a few tiles, then solve every tile and blend them."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from taskscope.core.devices import batch_size
from taskscope.core.errors import InputError
from taskscope.core.progress import progress
from taskscope.fpm.calibration import calibrate, find_orientation
from taskscope.fpm.diagnosis import Verdict, judge_fit
from taskscope.fpm.field_map import FieldMap, map_field
from taskscope.fpm.findings import Findings
from taskscope.fpm.layout import Axis, border_px, calibration_side, field_side, textured_corners
from taskscope.fpm.levels import measure_levels, vignetting_weights
from taskscope.fpm.mosaic import Mosaic
from taskscope.fpm.optics import DEFOCUS, PARALLAX, build_optics, corrected
from taskscope.fpm.options import Options
from taskscope.fpm.readings import Readings
from taskscope.fpm.result import Reconstruction
from taskscope.fpm.search import Search
from taskscope.fpm.solver import Plan, Solver
from taskscope.fpm.tiles import TileCutter

_MOST_PASSES = 100
_MOST_SITES_PER_SIDE = 4


@dataclass(frozen=True, eq=False)
class Calibration:
    orientation: int
    search: Search
    """On the tile that was calibrated first, with the LED table in the right orientation."""
    field_map: FieldMap
    verdict: Verdict


def reconstruct_auto(
    readings: Readings, options: Options, measured_pupil: torch.Tensor | None, iterations: int | None, upsample: int
) -> Reconstruction:
    capture = readings.capture
    levels = measure_levels(readings, estimate_dark=capture.dark is None)
    cutter = TileCutter(readings, levels, options.stray_light)
    calibration = calibrate_field(cutter, options, measured_pupil)
    passes = _MOST_PASSES if iterations is None else iterations
    plan = Plan(passes, iterations is None, options.step, options.recover_pupil, options.gains, options.stray_light)
    rows, columns = _lay_out(cutter, calibration, options.tile_px)
    mosaic, findings = Mosaic(rows, columns, upsample, readings.device), Findings()
    _solve_tiles(cutter, calibration, rows, columns, plan, mosaic, findings)

    stated, patterns = calibration.search.microscope, capture.microscope.leds.patterns
    field = mosaic.finish(math.sqrt(levels.bright / (1 if patterns is None else patterns.max())))
    microscope = corrected(stated, calibration.field_map.at(np.zeros(2)))
    estimates = findings.estimates(cutter, calibration.orientation, stated, calibration.field_map, options)
    estimates = replace(estimates, explained=calibration.verdict.explained, warnings=calibration.verdict.warnings)
    return Reconstruction(
        field, findings.pupil, findings.history, findings.converged, microscope, upsample, (estimates,)
    )


def _position_mm(cutter: TileCutter, corners: object, side: int) -> NDArray[np.float64]:
    """The middles of tiles, from the middle of the field."""
    capture = cutter.readings.capture
    return (np.asarray(corners) + (side - np.array(capture.frame_shape)) / 2) * capture.microscope.pixel_um / 1e3


def calibrate_field(cutter: TileCutter, options: Options, measured_pupil: torch.Tensor | None) -> Calibration:
    capture = cutter.readings.capture
    microscope, (corrections, free) = capture.microscope, options.start()
    find_parallax, free[PARALLAX] = bool(free[PARALLAX]), False

    def first_tile(defocus_um: float) -> tuple[Search, tuple[int, int], int]:
        border = border_px(microscope, defocus_um)
        side = calibration_side(microscope, capture.frame_shape, border)
        [corner] = textured_corners(cutter.readings, side, (1, 1))
        tile = cutter.cut_one(corner, side, border)
        return Search(microscope, tile, microscope.leds.frame_count, free, measured_pupil), corner, border

    with progress("Calibrating", 2) as advance:
        orientation, corrections = find_orientation(
            first_tile(corrections[DEFOCUS])[0], corrections, options.orientations()
        )
        advance(1)
        microscope = replace(microscope, leds=microscope.leds.oriented(orientation))
        search, corner, border = first_tile(corrections[DEFOCUS])
        search, corrections = calibrate(search, corrections, options.gains)
        verdict = judge_fit(search, corrections, options.accept_poor_fit)
        advance(1)

    side = search.tile.side
    position_mm = _position_mm(cutter, corner, side)
    field_map = FieldMap.through(corrections, position_mm * free[:2], corrections[PARALLAX])
    rows, columns = (
        min(_MOST_SITES_PER_SIDE, math.ceil(math.log2(max(2, size / side)))) + (size > 2 * side)
        for size in capture.frame_shape
    )
    rows, columns = min(rows, _MOST_SITES_PER_SIDE), min(columns, _MOST_SITES_PER_SIDE)
    if rows * columns > 1:
        corners = textured_corners(cutter.readings, side, (rows, columns))
        sites = [replace(search, tile=cutter.cut_one(corner, side, border)) for corner in corners]
        field_map = map_field(corrections, position_mm, sites, _position_mm(cutter, corners, side), find_parallax)
    return Calibration(orientation, search, field_map, verdict)


def _lay_out(cutter: TileCutter, calibration: Calibration, tile_px: int | None) -> tuple[Axis, Axis]:
    height, width = shape = cutter.readings.capture.frame_shape
    spread = _position_mm(cutter, np.stack(np.mgrid[0:height:3j, 0:width:3j], -1), 0)
    border = border_px(
        calibration.search.microscope, float(np.median(abs(calibration.field_map.at(spread)[..., DEFOCUS])))
    )
    side = tile_px or field_side(shape, border)
    if side < 8 * border and side < max(shape) + 2 * border:
        raise InputError(f"tile_px is {side}, but this blur needs tiles of {8 * border} px or more. Leave it out.")
    return Axis(height, side, border), Axis(width, side, border)


def _solve_tiles(
    cutter: TileCutter,
    calibration: Calibration,
    rows: Axis,
    columns: Axis,
    plan: Plan,
    mosaic: Mosaic,
    findings: Findings,
) -> None:
    search, side, device = calibration.search, rows.side, cutter.readings.device
    middle = corrected(search.microscope, calibration.field_map.at(np.zeros(2)))
    order = torch.from_numpy(middle.leds.centre_outwards()).to(device)
    at_once = batch_size(8 * side**2 * len(order), device)
    with progress("Reconstructing tiles", len(rows.starts) * len(columns.starts)) as advance:
        for row, top in enumerate(rows.starts):
            band = cutter.band(top, side)
            for first in range(0, len(columns.starts), at_once):
                lefts = columns.starts[first : first + at_once]
                tiles = cutter.cut(band, top, lefts, rows.border)
                positions_mm = _position_mm(cutter, [(top, left) for left in lefts], side)
                corrections = calibration.field_map.at(positions_mm)
                optics = build_optics(search.microscope, corrections, side, tiles.unscattered, search.measured_pupil)
                weights = vignetting_weights(cutter.levels, tiles.unscattered, optics.angles)
                solver = Solver(tiles, optics, order, search.gains, weights).run(plan)
                for column, field in enumerate(solver.fields(mosaic.upsample), first):
                    mosaic.add(row, column, field)
                findings.add(solver, positions_mm, corrections)
                advance(len(lefts))
