"""Writes the kernels of one of nvcc's objects as text: `listing.py CUOBJDUMP OBJECT OUT`.

A kernel has these lines. Only the architectures that are interpreted get more than the first.

    kernel NAME ARCHITECTURE REGISTERS STACK_BYTES SHARED_BYTES
    parameter OFFSET BYTES          where each argument goes in constant bank 0
    bank NUMBER HEX                 constants, such as jump tables
    CONTROL IMMEDIATE INSTRUCTION   the first two are fields of the encoding, in hex
"""

import os
import re
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

INTERPRETED = (80, 90)

_RESOURCES = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)")
_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;\s*/\* (0x\w+) \*/\s+/\* (0x\w+) \*/")
# Attributes in a kernel's .nv.info section, and the format of those that have a length.
_PARAMETER_BANK, _PARAMETER, _SIZED = 0x0A, 0x17, 4


def _sections(elf: bytes) -> dict[str, bytes]:
    (start,) = struct.unpack_from("<Q", elf, 0x28)
    entry_bytes, count, names_index = struct.unpack_from("<HHH", elf, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", elf, start + i * entry_bytes) for i in range(count)]
    names = elf[headers[names_index][1] :]
    return {
        names[name : names.index(0, name)].decode(): elf[offset : offset + size]
        for name, offset, size in headers
    }


def _parameters(info: bytes) -> list[tuple[int, int]]:
    base, found, at = 0, [], 0
    while at < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, at)
        if attribute == _PARAMETER_BANK:
            (base,) = struct.unpack_from("<4xH", info, at + 4)
        elif attribute == _PARAMETER:
            found.append(struct.unpack_from("<4xHHI", info, at + 4))
        at += 4 + (size if form == _SIZED else 0)
    return [(base + offset, flags >> 18) for _, offset, flags in sorted(found)]


def _body(name: str, sections: dict[str, bytes], disassembly: str) -> Iterator[str]:
    for offset, size in _parameters(sections[f".nv.info.{name}"]):
        yield f"parameter {offset} {size}"
    for bank, section in [(2, f".nv.constant2.{name}"), (3, ".nv.constant3")]:
        if sections.get(section):
            yield f"bank {bank} {sections[section].hex()}"
    for text, low, high in _INSTRUCTION.findall(disassembly):
        control, immediate = int(high, 16) >> 41 & 0x1FFFF, int(low, 16) >> 32
        yield f"{control:x} {immediate:x} {text.replace('] [', '][')}"


def listing(cuobjdump: Path, compiled: Path) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:

        def dump(*arguments: str | Path) -> str:
            # cuobjdump looks for nvdisasm on the PATH.
            path = {"PATH": os.pathsep.join([str(cuobjdump.parent), *os.get_exec_path()])}
            command = [cuobjdump, *arguments]
            return subprocess.check_output(command, text=True, cwd=folder, env=os.environ | path)

        dump("-xelf", "all", compiled.resolve())
        for cubin in sorted(Path(folder).iterdir()):
            architecture = int(re.findall(r"sm_(\d+)", cubin.name)[-1])
            disassembly = dump("-sass", cubin) if architecture in INTERPRETED else ""
            code = dict(part.split("\n", 1) for part in disassembly.split("Function : ")[1:])
            sections = _sections(cubin.read_bytes())
            for name, *resources in _RESOURCES.findall(dump("-res-usage", cubin)):
                yield f"kernel {name} {architecture} {' '.join(resources)}"
                if disassembly:
                    yield from _body(name, sections, code[name])


if __name__ == "__main__":
    tool, source, target = map(Path, sys.argv[1:])
    target.write_text("".join(f"{line}\n" for line in listing(tool, source)))
