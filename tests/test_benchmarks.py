"""The benchmarks that the docs show still run. Their figures mean nothing at this size."""

import json
import re
import shlex
import subprocess

import pytest

from tests.support.docs import commands
from tests.support.forked import python
from tests.support.jobs import ROOT, offline_environment
from tests.support.recipes import LLAMA_FACTORY, MODEL, write_data
from tests.support.tiny_models import write_model
from tests.support.tuning import write_pairs

# What each adds to its documented command, and something that it prints last.
SMALL = {
    "data_scale": ("--rows 200 --megabytes 1", "row 180, streamed"),
    "duration": ("", "| long |"),
    "grpo": ("--rounds 1 --vllm=", "`rollout=ranks`"),
    "host": ("", "derived description"),
    "kernels": ("", "as fast"),
    "learning": ("--seeds 1", "| With a tool | `reward`"),
    "llama_factory": ("", "| 6 |"),
    "memory": ("", "`parallel=single`"),
    "recipes": ("", "| LLaMA-Factory | 1 | 0 | 0 | 1 |"),
    "roofline": ("model.config.text_config.num_hidden_layers=4 model.config.vision_config.depth=25", "TRL takes"),
    "speed": ("--only sft --rounds 1", "GFLOP/s"),
    "video": ("", "| 10 |"),
}


def documented():
    for line in commands():
        if re.match("python -m benchmarks|make benchmark", line):
            needs_chip = "kernels hardware=ascend" in line
            yield pytest.param(line, marks=[pytest.mark.npu] * needs_chip)


def as_python(line):
    if line.startswith("make "):
        shown = subprocess.check_output([*line.split(), "--dry-run", "--old-file=setup"], cwd=ROOT, text=True)
        line = re.search(r"python -m .*", shown)[0]
    return shlex.split(line)[2:]


@pytest.mark.slow
@pytest.mark.parametrize("line", list(documented()))
def test_a_benchmark_runs_in_miniature(line, tmp_path):
    model = write_model("qwen3", tmp_path / "model", {"architectures": ["Qwen3ForCausalLM"]})
    rows = [{"instruction": f"{n} + 1?", "output": str(n + 1)} for n in range(64)]
    (tmp_path / "alpaca_en_demo.json").write_text(json.dumps(rows))
    write_pairs(tmp_path).rename(tmp_path / "dpo_en_demo_60.json")
    (examples := tmp_path / "LLaMA-Factory/examples").mkdir(parents=True)
    (examples / "sft.yaml").write_text(LLAMA_FACTORY.replace(str(MODEL), "Qwen/Qwen3-0.6B"))
    write_data(examples.parent)
    module, *arguments = as_python(line)
    more, last = SMALL[module.removeprefix("benchmarks.")]
    env = offline_environment(tmp_path) | {"PYTHONPATH": str(ROOT)}
    result = python("-m", "tests.support.miniature", model, module, *arguments, *more.split(), cwd=tmp_path, env=env)
    assert result.returncode == 0, result.stderr
    assert last in result.stdout
