"""Runs every linter on every tracked file: lint.py BUILD_FOLDER [PATH...].

With paths, runs clang-tidy alone, on the sources under them.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path


def tracked(*patterns: str) -> list[str]:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", *patterns]
    return [name for name in subprocess.check_output(command, text=True).split("\0") if os.path.isfile(name)]


def common_flags(command: str) -> list[str]:
    words = shlex.split(command.replace("-isystem ", "-isystem"))
    return ["-std=c++20", *(word for word in words if word.startswith(("-I", "-D", "-isystem/")))]


def cuda_flags(nvcc_command: str) -> list[str]:
    """clang's flags for a file that nvcc builds. It parses host and device code alike in the device pass."""
    toolkit = Path(shlex.split(nvcc_command)[0]).resolve().parents[1]
    return [
        *("-xcuda", "--cuda-gpu-arch=sm_90a", f"--cuda-path={toolkit}"),
        *("-Wno-unknown-cuda-version", "-isystem", f"{toolkit}/include/cccl"),
        *common_flags(nvcc_command),
    ]


@cache
def precompiled(build: Path, is_test: bool) -> Path:
    output = build / f"lint{'-test' * is_test}.pch"
    flags = ["-std=c++20", "-fpch-instantiate-templates", *["-DHEADRACE_TEST"] * is_test]
    subprocess.run(["clang++-22", *flags, "-xc++-header", "cmake/precompiled.h", "-o", output], check=True)
    return output


def sources_in(name: str) -> list[str]:
    """A unity build compiles files that only include the sources."""
    if not Path(name).name.startswith("unity_"):
        return [name]
    return [os.path.relpath(path) for path in re.findall(r'#include "(.*)"', Path(name).read_text())]


def tidy_commands(build: Path, paths: list[str]) -> list[list[str]]:
    entries = json.loads((build / "compile_commands.json").read_text())
    built = {os.path.relpath(entry["file"]): entry["command"] for entry in entries}
    units = {source: unit for unit in built for source in sources_in(unit)}
    sources = [name for name in tracked(*paths) if name.endswith((".cu", ".cpp"))]
    commands = []
    for name in dict.fromkeys(units.get(source, source) for source in sources):
        # A file that is not in this build, such as a fuzzer, gets the flags of any library.
        alike = "src/runtime/cuda/kernels/decode.cu" if "cuda" in name else "src/engine/llm.cpp"
        command = built.get(name, built.get(units.get(alike, alike)))
        if command is None:
            print(f"skipped {name}: needs the CUDA toolkit")
            continue
        if name.endswith(".cu"):
            flags = cuda_flags(command)
        else:
            header = precompiled(build, "-DHEADRACE_TEST" in command.split())
            flags = [*common_flags(command), "-include-pch", str(header)]
        exceptions = ["--checks=-bugprone-suspicious-include"] * (name not in sources)
        commands.append(["clang-tidy-22", "--quiet", *exceptions, name, "--", *flags])
    return commands


def other_commands() -> list[list[str]]:
    scripts = [name for name in tracked("scripts", ".ci") if re.match(r"#!.*sh\n", Path(name).read_text())]
    return [
        ["clang-format-22", "--dry-run", "--Werror", *tracked("*.h", "*.cpp", "*.cuh", "*.cu")],
        [sys.executable, "-m", "ruff", "format", "--check", "--quiet"],
        [sys.executable, "-m", "ruff", "check", "--quiet"],
        [sys.executable, "-m", "mypy", "--no-error-summary"],
        ["shellcheck", *scripts],
    ]


def private_includes() -> list[str]:
    """Public headers reach those of src/ only through include/headrace/bridge."""
    headers = [name for name in tracked("include") if not name.startswith("include/headrace/bridge/")]
    return [
        f"{name} includes the private header {path}"
        for name in headers
        for path in re.findall(r'#include "(?!headrace/)(.*)"', Path(name).read_text())
    ]


def passes(command: list[str]) -> bool:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if result.returncode != 0:
        print(f"failed: {shlex.join(command)[:100]}\n{result.stdout}", flush=True)
    return result.returncode == 0


def main() -> int:
    build, *paths = sys.argv[1:]
    commands = ([] if paths else other_commands()) + tidy_commands(Path(build), paths)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = sum(pool.map(passes, commands))
    print(f"{passed} of {len(commands)} lint runs passed")
    for problem in (problems := private_includes()):
        print(problem)
    return passed != len(commands) or bool(problems)


if __name__ == "__main__":
    sys.exit(main())
