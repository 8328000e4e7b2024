"""Whether this is `make test-ascend`, where the real torch_npu is loaded with no CANN behind it."""

import os

IN_LANE = "cann-placeholders" in os.environ.get("LD_LIBRARY_PATH", "")
STAND_INS = ["tests.ascend.stand_ins"] if IN_LANE else []
