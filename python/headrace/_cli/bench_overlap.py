"""Time independent jobs back to back, on two CUDA streams, and under each policy."""

import argparse
import json
from pathlib import Path

from headrace import InputError, _core, _job
from headrace._cli import arguments, trace
from headrace._cli.device import open_device
from headrace._cli.status import say_progress

_NPU = "npu"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=_bench)
    purpose = "run nothing, and predict the times for a machine description (default: the built-in NPU)"
    parser.add_argument("--simulate", nargs="?", const=_NPU, metavar="FILE", help=purpose)
    arguments.add_json(parser)
    trace.add_flag(parser, "a step of the GEMM and the softmax as a pair")
    arguments.add_device(parser)


def _bench(options: argparse.Namespace) -> None:
    if options.simulate is not None:
        if options.trace:
            raise InputError("--trace: nothing runs with --simulate")
        bench = _job.finish(
            _core.simulate_overlap(None if options.simulate == _NPU else Path(options.simulate))
        )
        setting = {"simulated": True, "description": options.simulate}
        heading = f"Simulated for the description {options.simulate}; nothing was measured."
    else:
        with trace.saver(options.trace) as save_trace:
            device = open_device(options)
            say_progress("timing")
            bench = _job.finish(_core.bench_overlap(device, options.trace is not None))
            save_trace(bench.trace)
        setting = {
            "simulated": False,
            "device": device.id,
            "device_name": device.name,
            "both_busy": bench.both_busy,
        }
        heading = f"Measured on {device.name}."
    print(json.dumps(_figures(bench) | setting) if options.json else "\n".join([heading, *_lines(bench)]))


def _figures(bench: _core.OverlapBench) -> dict[str, object]:
    contests = {
        contest.name: {
            "alone_us": contest.alone_us,
            "ways": {
                way.name: {"us": way.us, "predicted_us": way.predicted_us or None, "sharing": way.sharing}
                for way in contest.ways
            },
        }
        for contest in bench.contests
    }
    latencies = {each.name: {"short_us": each.short_us, "step_us": each.step_us} for each in bench.latencies}
    return {"contests": contests, "latencies": latencies}


def _lines(bench: _core.OverlapBench) -> list[str]:
    lines = []
    for contest in bench.contests:
        alone = " + ".join(f"{us:.1f}" for us in contest.alone_us)
        lines += ["", f"{contest.name}: {alone} µs alone" if alone else contest.name]
        lines.append(f"  {'':14}{'µs':>9}{'speed-up':>10}{'on the last':>13}{'predicted':>11}")
        for last, way in zip([contest.ways[0], *contest.ways], contest.ways, strict=False):
            gains = f"{contest.ways[0].us / way.us:9.2f}x{last.us / way.us:12.2f}x"
            predicted = f"{way.predicted_us:.1f}" if way.predicted_us else ""
            lines.append(f"  {way.name:14}{way.us:9.1f}{gains}{predicted:>11}  {way.sharing}".rstrip())
    if bench.latencies:
        lines += ["", "A short job beside a long one: µs until it ends, and until both have"]
        lines += [f"  {each.name:14}{each.short_us:9.1f}{each.step_us:9.1f}" for each in bench.latencies]
        share = f"{bench.both_busy:.0%} of the time"
        lines += ["", f"As a pair, the GEMM and the softmax are both at work on a core {share}."]
    return lines
