"""Measure what µops, edges and bytes cost on a device, and print its machine description."""

import argparse
from contextlib import nullcontext
from pathlib import Path

from headrace import _core, _job
from headrace._cli import arguments
from headrace._cli.device import open_device
from headrace._cli.status import say, say_progress
from headrace._files import output_file

_POOR_FIT = 0.3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=_calibrate)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="write it there instead")
    arguments.add_device(parser)


def _calibrate(options: argparse.Namespace) -> None:
    with output_file(options.output) if options.output else nullcontext() as file:
        device = open_device(options)
        say_progress("timing made-up models")
        calibration = _job.finish(_core.calibrate(device))
        if file:
            file.write(calibration.description.encode())
    if calibration.worst_error > _POOR_FIT:
        say(f"note: a probe's prediction is {calibration.worst_error:.0%} off; was the device busy?")
    if options.output:
        say(f"wrote {options.output}; name it in HEADRACE_MACHINE, or in `compile --machine`")
    else:
        print(calibration.description, end="")
