from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import Path
from types import EllipsisType
from typing import Generic, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

_Result = TypeVar("_Result")

__version__: str
max_cores: int
max_batch: int
max_drafts: int
max_ranks: int
chunk_rows: list[int]
passes: list[str]
settings: list[tuple[str, Literal["flag", "integer", "number", "tokens", "biases"], float, float, str]]

class InputError(ValueError): ...
class DeviceError(RuntimeError): ...

class Job(Generic[_Result]):
    @property
    def is_paused(self) -> bool: ...
    def resume(self) -> None: ...
    def poll(self) -> bool: ...
    def cancel(self) -> str: ...
    def result(self) -> _Result: ...

class Progress:
    def take(self) -> tuple[str, int, int] | None: ...

class LLMOptions:
    device: str
    tensor_parallel: int
    threads: int
    max_context: int
    kv_memory: int
    random_weights: bool
    weights: str
    kv_cache: str
    draft: str
    draft_tokens: int
    trace: bool
    override_generation_config: str
    def watch(self) -> Progress: ...

class GenerateOptions:
    """It has an attribute for each of `settings`."""

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    ignore_eos: bool
    logprobs: int | None
    prompt_logprobs: int | None
    stop_tokens: list[int]
    logits: bool

class GenerationConfig:
    stop_strings: list[str]
    end_tokens: list[int]

def read_generation_config(folder: Path, options: LLMOptions, /) -> GenerationConfig: ...

class LLMInfo:
    device: str
    device_name: str
    passed_over: str
    vocab_size: int
    max_context: int
    notices: list[str]

class ModelBench:
    allocated_bytes: int
    weight_bytes: int
    kv_bytes: int
    encodings: list[str]
    trace: str
    info: LLMInfo

class DecodeBench(ModelBench):
    ms_per_step: float
    predicted_ms_per_step: float
    bytes_per_step: int
    read_ceiling_gb_s: float

class PrefillBench(ModelBench):
    ms: float
    chunks: list[int]

class Drafted:
    tokens: list[int]
    drafts: list[int]
    logits: list[float]
    cached_tokens: int

def probe_drafter(
    folder: Path, options: LLMOptions, batches: list[list[list[int]]], rounds: int, /
) -> list[Drafted]: ...
def check_config(folder: Path, /) -> None: ...
def check_drafter(target: Path, folder: Path, /) -> None: ...
def has_mtp(folder: Path, /) -> bool: ...
def is_skipped_tensor(name: str, of_mtp: bool, /) -> bool: ...
def bench_decode(
    folder: Path, options: LLMOptions, batch: int, contexts: list[int], pauses: bool, /
) -> Job[DecodeBench]: ...
def bench_prefill(folder: Path, options: LLMOptions, tokens: int, pauses: bool, /) -> Job[PrefillBench]: ...
def compile_step(
    folder: Path,
    weights: str,
    kv_cache: str,
    target: str,
    description: Path | None,
    cores: int,
    ranks: int,
    batch: int,
    tokens: int,
    draft: str,
    drafts: int,
    schedule: Path | None,
    check: bool,
    dump_after: str | None,
) -> Job[tuple[str, str, str]]: ...

class Event:
    id: int
    token: int | None
    logprobs: list[tuple[int, float, int]]
    logits: NDArray[np.float32]
    shares_step: bool
    wants_masks: list[int] | None
    cached_tokens: int
    queued_seconds: float
    error: str
    is_last: bool
    stopped: bool
    def prompt_logprobs_at(self, position: int, /) -> list[tuple[int, float, int]]: ...

class Mailbox:
    def fileno(self) -> int: ...
    def take(self) -> list[Event]: ...
    def wait(self) -> list[Event]: ...

class Status:
    running: int
    waiting: int
    pauses: int
    pages: int
    free_pages: int
    seconds_stuck: float
    failure: str

class Adapter: ...

class Resolved:
    min_tokens: int

class Answers:
    ids: list[int]

class Service:
    info: LLMInfo
    def resolve(self, options: GenerateOptions, fallbacks: GenerateOptions, /) -> Resolved: ...
    def check(
        self,
        prompt: Sequence[int],
        settings: Resolved,
        adapter: Adapter | None,
        first_mask: bytes | None,
        n: int,
    ) -> Answers: ...
    def submit(self, answers: list[Answers], mailbox: Mailbox, /) -> None: ...
    def cancel(self, number: int, /) -> None: ...
    def allow(self, number: int, masks: list[bytes], /) -> None: ...
    def interrupt(self, numbers: list[int], /) -> str: ...
    def trace(self) -> str: ...
    def status(self) -> Status: ...
    def close(self) -> None: ...

def load(folder: Path, options: LLMOptions, /) -> Job[Service]: ...
def serve(folder: Path, options: LLMOptions, rows: int, expected: list[Adapter], /) -> Job[Service]: ...
def load_adapter(folder: Path, model: Path, /) -> Adapter: ...

class Tensor:
    name: str
    is_input: bool
    dtype: Literal["bf16", "f32", "i32", "fp8"]
    shape: tuple[int, int, int, int]

class Program:
    source: str
    ranks: int
    has_graph: bool
    def check(self) -> str | None: ...
    def require_preconditions(self, inputs: Mapping[str, bytes], steps: int, /) -> None: ...
    def bound_tensors(self) -> list[Tensor]: ...

class Outputs:
    trace: str
    def __getitem__(self, name: str, /) -> bytes: ...

class Device:
    id: str
    name: str
    passed_over: str
    def execute(
        self,
        program: Program,
        inputs: Mapping[str, bytes],
        wanted: Sequence[str],
        steps: int,
        deadline_ms: int,
        traced: bool,
        /,
    ) -> Job[Outputs]: ...

def parse_program(text: str, source: str, /) -> Program: ...
def open_device(device: str, threads: int, ranks: int = 0, /) -> Device: ...

class Figure:
    experiment: str
    unit: str
    setting: str
    value: float

class Calibration:
    description: str
    worst_error: float

class MixTimes:
    rows: list[int]
    step_ms: float
    fixed_step_ms: float
    alone_ms: float
    fixed_alone_ms: float

class LoraBench:
    base_step_ms: float
    mixes: list[MixTimes]

def bench_lora(
    device: Device, folder: Path, weights: str, kv_cache: str, batch: int, rank: int, /
) -> Job[LoraBench]: ...
def calibrate(device: Device, /) -> Job[Calibration]: ...
def ablation(device: Device, folder: Path, /) -> Job[list[Figure]]: ...

class Way:
    name: str
    sharing: str
    us: float
    predicted_us: float

class Contest:
    name: str
    alone_us: list[float]
    ways: list[Way]

class Latency:
    name: str
    short_us: float
    step_us: float

class OverlapBench:
    contests: list[Contest]
    latencies: list[Latency]
    both_busy: float
    trace: str

def bench_overlap(device: Device, keeps_trace: bool, /) -> Job[OverlapBench]: ...
def simulate_overlap(description: Path | None) -> Job[OverlapBench]: ...

class Workload:
    @staticmethod
    def gemm(m: int, n: int, k: int, is_tf32: bool, /) -> Workload: ...
    @staticmethod
    def attention(tokens: int, cached: int, /) -> Workload: ...
    @staticmethod
    def prefill(device: Device, folder: Path, weights: str, kv_cache: str, rows: int, /) -> Workload: ...

class Rate:
    ms: float
    tflops: float
    is_tuned: bool
    trace: str

class Tuning:
    schedule: str
    untuned_ns: float
    tuned_ns: float
    weighed: int
    timed: int

def measure_rate(device: Device, work: Workload, schedule: Path | None, traced: bool) -> Job[Rate]: ...
def tune(device: Device, work: Workload, /) -> Job[Tuning]: ...
def tuned_path(device: Device, work: Workload, /) -> Path | None: ...

class Timeline:
    length: int
    def summary(self) -> str: ...
    def layers(self, first: int, end: int, /) -> tuple[int, int]: ...
    def draw(self, begin: int, end: int, /) -> str: ...

def read_trace(content: bytes, source: str, /) -> Timeline: ...

class DType(Enum):
    bf16 = 0
    f32 = 1
    i32 = 2
    @property
    def name(self) -> Literal["bf16", "f32", "i32"]: ...

class Shape:
    dtype: DType
    rows: int
    cols: int
    def __init__(self, dtype: DType, rows: int, cols: int, /) -> None: ...

class Report:
    program: str
    explanation: str

class Value:
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def dtype(self) -> Literal["bf16", "f32", "i32"]: ...
    def __add__(self, other: Value | float, /) -> Value: ...
    def __sub__(self, other: Value | float, /) -> Value: ...
    def __mul__(self, other: Value | float, /) -> Value: ...
    def __truediv__(self, other: Value | float, /) -> Value: ...
    def __radd__(self, other: float, /) -> Value: ...
    def __rsub__(self, other: float, /) -> Value: ...
    def __rmul__(self, other: float, /) -> Value: ...
    def __rtruediv__(self, other: float, /) -> Value: ...
    def __neg__(self) -> Value: ...
    def __matmul__(self, other: Value, /) -> Value: ...
    def __getitem__(self, key: int | slice | tuple[int | slice | EllipsisType, int | slice], /) -> Value: ...
    @property
    def T(self) -> Value: ...  # noqa: N802

class GraphProgram:
    device: str
    passed_over: str
    inputs: dict[str, Shape]
    outputs: dict[str, Shape]
    def report(self) -> Report: ...
    def bind(self, arrays: dict[str, object], /) -> None: ...
    def run(self, arrays: dict[str, object], stream: int, /) -> None: ...
    def wait(self) -> None: ...
    def reset(self) -> None: ...
    def trace(self) -> str: ...

class Graph:
    @staticmethod
    def together(parts: Mapping[str, Graph], /) -> Graph: ...
    def input(self, name: str, shape: Shape, /) -> Value: ...
    def output(self, name: str, value: Value, /) -> None: ...
    def state(self, name: str, shape: Shape, /) -> Value: ...
    def feed(self, state: Value, value: Value, /) -> None: ...
    def named(self, name: str, value: Value, /) -> Value: ...
    def cast(self, a: Value, dtype: DType, /) -> Value: ...
    def unary(self, function: str, a: Value, dtype: DType | None, /) -> Value: ...
    def binary(self, function: str, a: Value, b: Value, dtype: DType | None, /) -> Value: ...
    def reduce(self, function: str, a: Value, axis: int, dtype: DType | None, /) -> Value: ...
    def swiglu(self, gate: Value, up: Value, dtype: DType | None, /) -> Value: ...
    def linear(self, x: Value, weights: Value, dtype: DType | None, /) -> Value: ...
    def matmul(self, x: Value, weights: Value, dtype: DType | None, /) -> Value: ...
    def transpose(self, a: Value, /) -> Value: ...
    def concat(self, parts: Sequence[Value], axis: int, dtype: DType | None, /) -> Value: ...
    def attention(
        self, q: Value, k: Value, v: Value, heads: int, batch: int, causal: bool, scale: float | None, /
    ) -> Value: ...
    def gather(self, table: Value, indices: Value, /) -> Value: ...
    def softmax(self, a: Value, dtype: DType | None, /) -> Value: ...
    def layer_norm(
        self, x: Value, weight: Value, bias: Value, eps: float, dtype: DType | None, /
    ) -> Value: ...
    def rms_norm(self, x: Value, weight: Value, eps: float, dtype: DType | None, /) -> Value: ...
    def rope(self, x: Value, positions: Value, frequencies: Value, dtype: DType | None, /) -> Value: ...
    def apply_all(
        self, name: str, inputs: Sequence[Value], attributes: Mapping[str, float], dtype: DType | None, /
    ) -> list[Value]: ...
    def apply(
        self, name: str, inputs: Sequence[Value], attributes: Mapping[str, float], dtype: DType | None, /
    ) -> Value: ...
    def check(self, target: str, schedule: str, /) -> Report: ...
    def compile(self, device: str, threads: int, schedule: str, trace: bool, /) -> GraphProgram: ...

def load_operators(path: str, /) -> None: ...
def check_operator(
    name: str,
    inputs: Sequence[Shape],
    attributes: Mapping[str, float],
    dtype: DType,
    device: str,
    least: float,
    most: float,
    tolerance: float | None,
    seed: int,
    /,
) -> None: ...
