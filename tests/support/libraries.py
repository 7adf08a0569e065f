"""Real shared libraries, made by the host's gcc, that need and hold what a CUDA extension would."""

import functools
import struct
import subprocess
import tempfile
from pathlib import Path

# c10::Error's constructor, under the old C++ ABI and under the new.
OLD_ABI = "_ZN3c105ErrorC2ENS_14SourceLocationESs"
NEW_ABI = "_ZN3c105ErrorC2ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"


@functools.cache
def library(*, defines=(), uses=(), sms=(), ptx=(), needs=(), glibc=None):
    entries = b"".join(
        struct.pack("<H2xIQ12xI8xQ", 1 if sm in ptx else 2, 48, 0, sm, 0) for sm in (*sms, *ptx)
    )
    fatbin = struct.pack("<I2xHQ", 0xBA55ED50, 16, len(entries)) + entries
    code = "".join(f"void {name}(void) {{}}\n" for name in defines)
    code += "".join(f"void {name}(void); void use{name}(void) {{ {name}(); }}\n" for name in uses)
    if sms:
        code += (
            f'__attribute__((section(".nv_fatbin"))) const char code[] = {{{",".join(map(str, fatbin))}}};\n'
        )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def link(source, out, *options):
            command = [
                "gcc",
                "-shared",
                "-fPIC",
                "-xc",
                "-",
                "-xnone",
                "-Wl,--no-as-needed",
                *options,
                "-o",
                out,
            ]
            subprocess.run(command, input=source, text=True, cwd=folder, check=True)
            return out

        others = [link("", need, f"-Wl,-soname,{need}") for need in needs]
        if glibc:
            (folder / "versions").write_text(f"GLIBC_{glibc} {{ recent; }};")
            others.append(link("void recent(void) {}", "librecent.so", "-Wl,--version-script=versions"))
            code += "void recent(void); void use_recent(void) { recent(); }\n"
        return (folder / link(code, "made.so", *others)).read_bytes()
