"""Measure speed."""

import argparse
import json
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from headrace import InputError, _core, _job
from headrace._cli import ablation, arguments, bench_lora, bench_overlap, bench_serve, rate, trace
from headrace._cli.status import say_device, say_progress
from headrace._drafter import Drafter
from headrace._options import Loading
from headrace._progress import Stages
from headrace._source import Source

_Bench = TypeVar("_Bench", bound=_core.ModelBench)

_DECODE = "Time 128 consecutive decode steps by the host's clock, sampling and token delivery included."
_PREFILL = "Time the reading of a prompt into the KV cache, by the host's clock."
_MEMORY = ("allocated_bytes", "weight_bytes", "kv_bytes", "encodings")
_FIGURES = (
    "ms_per_step",
    "predicted_ms_per_step",
    "bytes_per_step",
    "read_ceiling_gb_s",
    *_MEMORY,
)


def configure(parser: argparse.ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)
    decode = benchmarks.add_parser("decode", help=_DECODE, description=_DECODE)
    decode.set_defaults(command=_decode)
    arguments.add_model(decode)
    arguments.add_formats(decode)
    arguments.add_drafting(decode)
    arguments.add_random_weights(decode)
    arguments.add_override(decode)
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
    _add_wait(decode)
    arguments.add_json(decode)
    trace.add_flag(decode, "the last step")
    arguments.add_device(decode, several=True)
    arguments.add_tensor_parallel(decode)

    prefill = benchmarks.add_parser("prefill", help=_PREFILL, description=_PREFILL)
    prefill.set_defaults(command=_prefill)
    arguments.add_model(prefill)
    arguments.add_formats(prefill)
    arguments.add_random_weights(prefill)
    prefill.add_argument(
        "--tokens", type=arguments.integer(1), required=True, metavar="N", help="in the prompt"
    )
    _add_wait(prefill)
    arguments.add_json(prefill)
    trace.add_flag(prefill, "the last of the largest chunks")
    arguments.add_device(prefill, several=True)
    arguments.add_tensor_parallel(prefill)

    rate.configure_gemm(benchmarks.add_parser("gemm", help=rate.GEMM, description=rate.GEMM))
    rate.configure_attention(
        benchmarks.add_parser("attention", help=rate.ATTENTION, description=rate.ATTENTION)
    )
    for name, module in (
        ("serve", bench_serve),
        ("lora", bench_lora),
        ("overlap", bench_overlap),
        ("ablation", ablation),
    ):
        module.configure(benchmarks.add_parser(name, help=module.__doc__, description=module.__doc__))


def _add_wait(parser: argparse.ArgumentParser) -> None:
    purpose = "once compiled, print `ready` and wait for a line of input"
    parser.add_argument("--wait", action="store_true", help=purpose)


def _lengths(text: str) -> list[int]:
    return [arguments.integer(1)(length) for length in text.split(",")]


def _decode(options: argparse.Namespace) -> None:
    given = options.context
    batch = options.batch or len(given)
    if len(given) not in (1, batch):
        raise InputError(f"--context has {len(given)} lengths, but --batch is {batch}")
    bench = _time(
        options, lambda folder, engine: _core.bench_decode(folder, engine, batch, given, options.wait)
    )
    info = bench.info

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
    _print_memory(bench)


def _prefill(options: argparse.Namespace) -> None:
    bench = _time(
        options, lambda folder, engine: _core.bench_prefill(folder, engine, options.tokens, options.wait)
    )
    if options.json:
        figures = {name: getattr(bench, name) for name in ("ms", "chunks", *_MEMORY)}
        setting = {
            "device": bench.info.device,
            "device_name": bench.info.device_name,
            "tokens": options.tokens,
        }
        print(json.dumps(figures | setting))
        return
    print(f"prompt     {bench.ms:.3f} ms for {options.tokens} tokens")
    print(f"rate       {1000 * options.tokens / bench.ms:.1f} tokens/s")
    print(f"chunks     {', '.join(f'{count} of {rows}' for rows, count in Counter(bench.chunks).items())}")
    _print_memory(bench)


def _time(
    options: argparse.Namespace, start: "Callable[[Path, _core.LLMOptions], _core.Job[_Bench]]"
) -> _Bench:
    say_progress(f"loading and timing {options.model}")
    with trace.saver(options.trace) as save_trace:
        source = Source(options.model, options.revision)
        loading = Loading(**arguments.loading(options), trace=options.trace is not None)
        engine = loading.engine_options()
        drafter = Drafter(source, loading.draft)
        engine.draft = drafter.option
        if not options.random_weights:
            source.fetch_weights()
            drafter.fetch_weights()
        with (stages := Stages(engine.watch())):
            job = start(source.folder, engine)

            def meanwhile() -> None:
                stages.update()
                if job.is_paused:
                    print("ready", flush=True)
                    sys.stdin.readline()
                    job.resume()

            bench = _job.finish(job, meanwhile)
        save_trace(bench.trace)
    for notice in bench.info.notices:
        warnings.warn(notice, stacklevel=1)
    say_device(bench.info.device, bench.info.device_name, bench.info.passed_over)
    return bench


def _print_memory(bench: _core.ModelBench) -> None:
    print(f"encodings  {', '.join(bench.encodings)}")
    needed = bench.weight_bytes + bench.kv_bytes
    print(
        f"allocated  {bench.allocated_bytes / 1e6:.1f} MB, for {needed / 1e6:.1f} MB of weights and KV cache"
    )
