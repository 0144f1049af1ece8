"""Time a model's shapes with each mechanism on and off, on random weights. Needs config.json alone."""

import argparse
import json
from itertools import groupby

from headrace import _core, _job
from headrace._cli import arguments
from headrace._cli.device import open_device
from headrace._cli.status import say_progress
from headrace._source import Source

_FIELDS = ("experiment", "setting", "value", "unit")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=_ablation)
    arguments.add_model(parser)
    arguments.add_json(parser)
    arguments.add_device(parser)


def _ablation(options: argparse.Namespace) -> None:
    folder = Source(options.model, options.revision).folder
    device = open_device(options)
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
