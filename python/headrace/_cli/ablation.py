"""Time a model's shapes with each mechanism on and off, on random weights. Needs config.json alone."""

import argparse
import json
from itertools import groupby

from headrace import _core, _job
from headrace._cli import arguments
from headrace._cli.status import say_device, say_progress
from headrace._source import Source

_FIELDS = ("experiment", "setting", "value", "unit")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=_ablation)
    arguments.add_model(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments.add_device(parser)


def _ablation(options: argparse.Namespace) -> None:
    folder = Source(options.model).folder
    device = _core.open_device(options.device, options.threads or 0)
    say_device(device.id, device.name, device.passed_over)
    say_progress(f"timing {options.model}")
    figures = _job.finish(_core.ablation(device, folder))
    if options.json:
        rows = [{name: getattr(figure, name) for name in _FIELDS} for figure in figures]
        print(json.dumps({"device": device.id, "device_name": device.name, "figures": rows}))
        return
    for (experiment, unit), settings in groupby(figures, lambda figure: (figure.experiment, figure.unit)):
        print(f"{experiment}: {unit}")
        for figure in settings:
            print(f"  {figure.value:10.2f}  {figure.setting}")
