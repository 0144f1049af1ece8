"""Measure speed."""

import argparse
import json
import warnings

from headrace import InputError, _core, _job
from headrace._cli import ablation, arguments, trace
from headrace._cli.status import say_device, say_progress
from headrace._options import llm_options
from headrace._source import Source

_DECODE = "Time 128 consecutive decode steps by the host's clock, sampling and token delivery included."
_FIGURES = (
    "ms_per_step",
    "predicted_ms_per_step",
    "bytes_per_step",
    "read_ceiling_gb_s",
    "allocated_bytes",
    "weight_bytes",
    "kv_bytes",
)


def configure(parser: argparse.ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)
    decode = benchmarks.add_parser("decode", help=_DECODE, description=_DECODE)
    decode.set_defaults(command=_decode)
    arguments.add_model(decode)
    arguments.add_random_weights(decode)
    add = decode.add_argument
    add(
        "--batch",
        type=arguments.integer(1),
        metavar="B",
        help="sequences in a step (default: one for each context)",
    )
    add(
        "--context",
        type=_lengths,
        default=[128],
        metavar="N[,N...]",
        help="at the middle step, of every sequence or of each (default: 128)",
    )
    add("--json", action="store_true", help="print one JSON object")
    trace.add_flag(decode, "the last step")
    arguments.add_device(decode)
    ablation.configure(benchmarks.add_parser("ablation", help=ablation.__doc__, description=ablation.__doc__))


def _lengths(text: str) -> list[int]:
    return [arguments.integer(1)(length) for length in text.split(",")]


def _decode(options: argparse.Namespace) -> None:
    given = options.context
    batch = options.batch or len(given)
    if len(given) not in (1, batch):
        raise InputError(f"--context has {len(given)} lengths, but --batch is {batch}")
    say_progress(f"loading and timing {options.model}")
    with trace.saver(options.trace) as save_trace:
        source = Source(options.model)
        if not options.random_weights:
            source.fetch_weights()
        engine = llm_options(options.device, options.threads, None, None, options.random_weights)
        engine.trace = options.trace is not None
        bench = _job.finish(_core.bench_decode(source.folder, engine, batch, given))
        save_trace(bench.trace)
    info = bench.info
    for notice in info.notices:
        warnings.warn(notice, stacklevel=1)
    say_device(info.device, info.device_name, info.passed_over)
    if options.json:
        figures = {name: getattr(bench, name) for name in _FIGURES}
        setting = {"device": info.device, "device_name": info.device_name, "batch": batch}
        print(json.dumps(figures | setting | {"context": given if len(given) > 1 else given[0]}))
        return
    read_gb_s = bench.bytes_per_step / bench.ms_per_step / 1e6
    print(f"step       {bench.ms_per_step:.3f} ms at batch {batch}, context {','.join(map(str, given))}")
    print(f"predicted  {bench.predicted_ms_per_step:.3f} ms")
    print(f"rate       {1000 * batch / bench.ms_per_step:.1f} tokens/s")
    print(f"read       {bench.bytes_per_step / 1e6:.1f} MB a step, {read_gb_s:.1f} GB/s")
    share = read_gb_s / bench.read_ceiling_gb_s
    print(f"ceiling    {bench.read_ceiling_gb_s:.1f} GB/s, of which that is {share:.1%}")
    needed = bench.weight_bytes + bench.kv_bytes
    print(
        f"allocated  {bench.allocated_bytes / 1e6:.1f} MB, for {needed / 1e6:.1f} MB of weights and KV cache"
    )
