"""Show where a traced step's time went."""

import argparse
import gzip
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

from headrace import InputError, _core, load_operators
from headrace._cli import arguments
from headrace._files import output_file, read_bytes

_GZIP_MAGIC = b"\x1f\x8b"
_MAX_UNPACKED_BYTES = 2**30


def add_flag(parser: argparse.ArgumentParser, what: str) -> None:
    purpose = f"save {what} for Perfetto and `headrace trace`; a name that ends in .gz compresses it"
    parser.add_argument("--trace", type=Path, metavar="FILE", help=purpose)


@contextmanager
def saver(path: Path | None) -> Iterator[Callable[[str], None]]:
    """Yields a function that takes the trace. The path is tried on entry."""
    if path is None:
        yield lambda _: None
        return
    with output_file(path) as file:

        def save(trace: str) -> None:
            if not trace:
                raise InputError("--trace: no step ran, since the prompt fills the context")
            content = trace.encode()
            file.write(gzip.compress(content, compresslevel=4) if path.suffix == ".gz" else content)

        yield save


def _span(end: Callable[[str], float]) -> Callable[[str], tuple[float, float]]:
    def parse(text: str) -> tuple[float, float]:
        first, colon, last = text.partition(":")
        if not colon or end(first) >= end(last):
            raise argparse.ArgumentTypeError(f"expected FROM:TO, with FROM below TO, not {text!r}")
        return end(first), end(last)

    return parse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=_trace)
    parser.add_argument("file", type=Path, metavar="FILE", help="from --trace")
    arguments.add_operators(parser)
    parser.add_argument("--svg", type=Path, metavar="OUT", help="also draw the timeline")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--window", type=_span(arguments.number(0, 1e12)), metavar="FROM:TO", help="draw only these µs")
    add("--layers", type=_span(arguments.integer(0)), metavar="FROM:TO", help="3:5 draws layers 3 and 4")


def _read(path: Path) -> _core.Timeline:
    content = read_bytes(path)
    if content.startswith(_GZIP_MAGIC):
        try:
            content = gzip.GzipFile(fileobj=BytesIO(content)).read(_MAX_UNPACKED_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{path}: damaged or cut short: {error}") from None
        if len(content) > _MAX_UNPACKED_BYTES:
            raise InputError(f"{path}: unpacks to more than the limit of {_MAX_UNPACKED_BYTES} bytes")
    return _core.read_trace(content, str(path).encode(errors="backslashreplace").decode())


def _window(options: argparse.Namespace, timeline: _core.Timeline) -> tuple[int, int]:
    if options.layers:
        return timeline.layers(*options.layers)
    if options.window:
        return round(1000 * options.window[0]), round(1000 * options.window[1])
    return 0, timeline.length


def _trace(options: argparse.Namespace) -> None:
    if (options.window or options.layers) and not options.svg:
        raise InputError("--window and --layers choose what to draw, so they need --svg OUT")
    for module in options.operators:
        load_operators(module)
    timeline = _read(options.file)
    if options.svg:
        if options.svg.exists() and options.svg.samefile(options.file):
            raise InputError(f"--svg {options.svg}: would overwrite the trace")
        with output_file(options.svg) as file:
            file.write(timeline.draw(*_window(options, timeline)).encode())
    print(timeline.summary(), end="")
