"""The benchmarks of one operator."""

import argparse
import json

from headrace import _core, _job
from headrace._cli import arguments, trace
from headrace._cli.device import open_device
from headrace._cli.status import say_progress

GEMM = "Time a matrix product on random data, at the rate that the device sustains."
ATTENTION = "Time causal attention likewise, for 32 heads of 128 in groups of 4."


def configure_gemm(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=_gemm)
    arguments.add_gemm(parser, required=True)
    _add_shared(parser)


def configure_attention(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=_attention)
    add = parser.add_argument
    add("--tokens", type=arguments.integer(1), required=True, metavar="N", help="queries")
    add("--cached", type=arguments.integer(0), default=0, metavar="N", help="positions in pages before those")
    _add_shared(parser)


def _add_shared(parser: argparse.ArgumentParser) -> None:
    arguments.add_schedule(parser)
    arguments.add_json(parser)
    trace.add_flag(parser, "the last step")
    arguments.add_device(parser)


def gemm_of(options: argparse.Namespace) -> _core.Workload:
    m, n, k = options.shape
    return _core.Workload.gemm(m, n, k, options.dtype == "tf32")


def _gemm(options: argparse.Namespace) -> None:
    _measure(options, gemm_of(options), {"shape": options.shape, "dtype": options.dtype or "bf16"})


def _attention(options: argparse.Namespace) -> None:
    work = _core.Workload.attention(options.tokens, options.cached)
    _measure(options, work, {"tokens": options.tokens, "cached": options.cached})


def _measure(options: argparse.Namespace, work: _core.Workload, setting: dict[str, object]) -> None:
    with trace.saver(options.trace) as save_trace:
        device = open_device(options)
        say_progress("timing")
        rate = _job.finish(_core.measure_rate(device, work, options.schedule, options.trace is not None))
        save_trace(rate.trace)
    if options.json:
        figures = {"tflops": rate.tflops, "ms": rate.ms, "tuned": rate.is_tuned}
        print(json.dumps(figures | setting | {"device": device.id, "device_name": device.name}))
    else:
        print(f"{rate.ms:.4f} ms, {rate.tflops:.4g} TFLOP/s{', as tuned' if rate.is_tuned else ''}")
