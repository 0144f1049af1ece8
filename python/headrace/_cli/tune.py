"""Search for the fastest schedule of a matrix product, or of a chunk of a model's prompt, and keep it."""

import argparse

from headrace import InputError, _core, _job
from headrace._cli import arguments, rate
from headrace._cli.device import open_device
from headrace._cli.status import say, say_progress
from headrace._files import output_file
from headrace._source import Source


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=_tune)
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="a folder, or OWNER/NAME; needs config.json alone")
    arguments.add_revision(parser)
    arguments.add_formats(parser)
    add("--tokens", type=int, choices=_core.chunk_rows[1:], metavar="N", help="in the chunk: %(choices)s")
    arguments.add_gemm(parser, required=False)
    arguments.add_device(parser)


def _workload(options: argparse.Namespace) -> tuple[_core.Device, _core.Workload]:
    if options.shape and not (options.model or options.tokens):
        work = rate.gemm_of(options)
        return open_device(options), work
    if options.model and options.tokens and not (options.shape or options.dtype):
        folder = Source(options.model, options.revision).folder
        device = open_device(options)
        return device, _core.Workload.prefill(
            device, folder, options.weights, options.kv_cache, options.tokens
        )
    raise InputError("give either --shape, perhaps with --dtype, or MODEL and --tokens")


def _tune(options: argparse.Namespace) -> None:
    device, work = _workload(options)
    say_progress("searching")
    tuning = _job.finish(_core.tune(device, work))
    print(tuning.schedule, end="", flush=True)
    say(
        f"weighed {tuning.weighed} cuts and timed {tuning.timed} programs: "
        f"{tuning.tuned_ns / 1e3:.1f} µs, against {tuning.untuned_ns / 1e3:.1f} untuned"
    )
    path = _core.tuned_path(device, work)
    if path is None:
        say("note: the cache is off, so the schedule is not kept")
        return
    for folder in reversed(path.parents):
        folder.mkdir(mode=0o700, exist_ok=True)
    with output_file(path) as file:
        file.write(tuning.schedule.encode())
    say(f"kept it in {path}")
