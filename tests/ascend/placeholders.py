"""Builds libraries with CANN's names and symbols, all of which fail, so that the real torch_npu loads without it.

python tests/ascend/placeholders.py FOLDER
"""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

LIBRARIES = ("ascendcl", "hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel")
CANN_SYMBOL = re.compile(r"acl|Hccl|Msprof|rt[A-Z]|_ZNK?(2ge|4gert)")


def build(folder):
    package = Path(find_spec("torch_npu").origin).parent
    binaries = [*package.glob("_C*.so"), package / "lib/libtorch_npu.so", package / "lib/libtensorpipe.so"]
    listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *binaries], text=True)
    symbols = {word for word in listing.split() if CANN_SYMBOL.match(word)}
    # The one function that returns text must not return a number.
    source = "".join(f"long {name}(void) {{ return {0 if 'ErrMsg' in name else 500000}; }}\n" for name in symbols)
    folder.mkdir(parents=True, exist_ok=True)
    for name in LIBRARIES:
        command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / f"lib{name}.so"]
        subprocess.run(command, input=source, text=True, check=True)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
