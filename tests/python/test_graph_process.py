"""How graphs share a process: with other libraries, with signals, and with its current CUDA device."""

import ctypes
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import headrace
from headrace import Graph


@pytest.mark.parametrize("modules", ["headrace, torch", "torch, headrace"])
def test_pytorch_imports_in_either_order(modules):
    """In a conda environment, it needs a newer libstdc++ than the system's."""
    pytest.importorskip("torch")
    result = subprocess.run([sys.executable, "-c", f"import {modules}"], capture_output=True, check=False)
    assert result.returncode == 0, result.stderr.decode()


@pytest.fixture
def module():
    path = Path(headrace.__file__).parents[2] / "bin" / "sample_operators.so"
    if not path.exists():
        pytest.skip("needs the C++ tests in the same build")
    return path


def test_an_operator_gives_several_results_and_updates_its_state(module):
    """With |k|² = 1/4, each step of the delta rule takes a quarter off the error."""
    script = f"""
import headrace, numpy as np
headrace.load_operators({str(module)!r})
graph = headrace.Graph()
k, v = graph.input("k", (8,)), graph.input("v", (8,))
o, error = graph.apply_all("delta_rule", [graph.state("s", (64,)), k, k, v])
graph.output("o", o)
graph.output("error", error)
program = graph.compile("cpu")
arrays = {{name: np.full((1, 8), 16, np.float32) for name in ("v", "o", "error")}}
for _ in range(3):
    program.run({{"k": np.eye(1, 8, dtype=np.float32) / 2, **arrays}})
    print(arrays["o"][0, 7], arrays["error"][0, 7])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.stdout.split() == ["4.0", "16.0", "7.0", "12.0", "9.25", "9.0"], result.stderr


def test_an_exception_crosses_from_a_module_of_operators(module):
    """The module throws it with the process's libstdc++, and the package catches it with its own."""
    pytest.importorskip("torch")
    script = f"""
import headrace
headrace.load_operators({str(module)!r})
import torch
graph = headrace.Graph()
x = graph.input("x", (2, 64))
try:
    graph.apply("streams", [x, x])
except headrace.InputError as error:
    print(error)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.stdout.startswith("streams(a f32[2, 64], b f32[2, 64]): expected "), result.stderr


@contextmanager
def ctrl_c_during(work):
    """Raises KeyboardInterrupt from a signal's handler, but only if that runs inside `work`."""

    def handler(_number, frame):
        if frame.f_code is work.__code__:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.02, 0.02)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def test_ctrl_c_ends_a_run_on_the_cpu_before_its_output_is_written():
    graph = Graph()
    x, w = graph.input("x", (2048, 2048)), graph.input("w", (2048, 2048))
    for _ in range(40):
        x = graph.linear(x, w)
    graph.output("y", x)
    program = graph.compile("cpu", threads=2)
    eye, y = np.eye(2048, dtype=np.float32), np.zeros((2048, 2048), np.float32)
    with ctrl_c_during(type(program).run):
        program.run({"x": eye, "w": eye, "y": y})
    program.wait()
    assert not y.any()


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_thread_keeps_its_cuda_context(device):
    """A new thread has none, so one card is enough to show a change. The last card shows most."""
    torch = pytest.importorskip("torch")
    device = f"cuda:{torch.cuda.device_count() - 1}"
    arrays = {name: torch.ones(16, 64, device=device) for name in ("x", "y")}
    torch.cuda.synchronize(device)
    driver = ctypes.CDLL("libcuda.so.1")

    def current():
        context = ctypes.c_void_p()
        assert driver.cuCtxGetCurrent(ctypes.byref(context)) == 0
        return context.value

    def use():
        graph = Graph()
        graph.output("y", graph.input("x", (16, 64)) * 3)
        program = graph.compile(device, trace=True)
        seen = {"compile": current()}
        for _ in range(2):
            program.run(arrays, stream=0)
        seen["run"] = current()
        for name in ("wait", "trace", "reset"):
            getattr(program, name)()
            seen[name] = current()
        del program
        return seen | {"drop": current()}

    with ThreadPoolExecutor(1) as thread:
        seen = thread.submit(use).result()
    assert seen == dict.fromkeys(seen)
    assert (arrays["y"] == 3).all()
