"""Find registers that a kernel's machine code reads although no way from its start has written them.

That is the mark of a fault in ptxas. It needs cuobjdump and nvdisasm on the PATH.
"""

import argparse
import re
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?(\S+) ?(.*?) ?;")
# A wgmma with its first operand in registers reads only the end of its descriptor.
_REGISTER = re.compile(r"(?<!gdesc\[)\bU?R\d+")
_PREDICATE = re.compile(r"!?U?P(\d|T)")
_WRITES_NO_REGISTER = re.compile(r"ST|RED\b|BRA|BAR|WARPSYNC|\w*SETP|NANOSLEEP|RET|R2P|CCTL|UBLK|UTMA")


@dataclass(frozen=True)
class Instruction:
    address: int
    text: str
    reads: frozenset[str]
    writes: frozenset[str]
    target: int | None
    goes_on: bool


def registers_written(opcode: str) -> int:
    """It may say too many, which can only hide a finding."""
    if tile := re.search(r"GMMA\.64x(\d+)", opcode):
        return int(tile[1]) // 2
    if re.search(r"\.128|HMMA|LDSM.*\.4", opcode):
        return 4
    return 2 if re.search(r"\.64|WIDE|^D|[FI]2F\.F64|CS2R$|LDSM.*\.2|SYNCS", opcode) else 1


def parse(address: str, guard: str, opcode: str, rest: str) -> Instruction:
    operands = [operand for operand in rest.split(", ") if not _PREDICATE.fullmatch(operand)]
    writes: set[str] = set()
    first = re.fullmatch(r"(U?R)(\d+)", operands[0]) if operands else None
    if first and not _WRITES_NO_REGISTER.match(opcode):
        writes = {f"{first[1]}{int(first[2]) + i}" for i in range(registers_written(opcode))}
        operands = operands[1:]
    reads = set(_REGISTER.findall(" ".join(operands)))
    if "PRMT" in opcode or "LOP3" in opcode:  # these may set a part of a register that holds nothing yet
        reads -= writes
    target = re.search(r"0x[0-9a-f]+$", rest) if opcode.startswith(("BRA", "CALL")) else None
    ends = opcode.startswith(("BRA", "EXIT", "RET", "BPT")) and not guard and "," not in rest
    return Instruction(
        int(address, 16),
        f"{guard}{opcode} {rest}",
        frozenset(reads),
        frozenset(writes),
        int(target[0], 16) if target else None,
        not ends,
    )


def unwritten(code: list[Instruction]) -> dict[str, Instruction]:
    """Each such register, and its first reader. Only a loop's first turn matters, so one pass will do."""
    found: dict[str, Instruction] = {}
    by_branches: dict[int, frozenset[str]] = defaultdict(frozenset)
    written: frozenset[str] | None = frozenset()  # None where only a backward branch leads
    for instruction in code:
        if instruction.address in by_branches:
            written = by_branches.pop(instruction.address) | (written or frozenset())
        if written is None:
            continue
        for register in instruction.reads - written:
            found.setdefault(register, instruction)
        written |= instruction.writes
        if instruction.target is not None:
            by_branches[instruction.target] |= written
        if not instruction.goes_on:
            written = None
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objects", nargs="+", type=Path, help="object files or cubins")
    is_faulty = False
    for path in parser.parse_args().objects:
        listing = subprocess.run(["cuobjdump", "-sass", path], capture_output=True, text=True, check=True)
        for function in listing.stdout.split("Function :")[1:]:
            code = [parse(*parts) for parts in _INSTRUCTION.findall(function)]
            for register, reader in unwritten(code).items():
                print(f"{path}: {register} is never written before {reader.address:#x}: {reader.text}")
                is_faulty = True
    return int(is_faulty)


if __name__ == "__main__":
    sys.exit(main())
