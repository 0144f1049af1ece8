"""Opening the device that a command's flags name."""

import argparse

from headrace import _core
from headrace._cli.status import say_device


def open_device(options: argparse.Namespace) -> _core.Device:
    device = _core.open_device(options.device, options.threads or 0)
    say_device(device.id, device.name, device.passed_over)
    return device
