"""Runs a benchmark on a tiny model and tiny sizes: `python -m tests.support.miniature MODEL BENCHMARK ARGUMENTS`."""

import functools
import importlib
import math
import sys
from pathlib import Path
from types import SimpleNamespace

from tests.support.forked import python
from tests.support.jobs import read_metrics, run_here


def _run_forked(command, env=None, **_):
    assert (result := python(*command[1:], env=env)).returncode == 0, result.stderr


_FORKING = SimpleNamespace(run=_run_forked, DEVNULL=None)


def _watch(command, *_):
    """In place of a process for each of twenty runs."""
    if "-c" in command:
        Path(command[-1]).mkdir()  # the peer's cache
    else:
        run_here(*command[2:], "data.workers=0")
    return 1.0, 1.0


def _train_briefly(run, *options):
    kept = [option for option in options if not option.startswith(("train.epochs", "train.max_steps"))]
    run_here(*kept, "train.max_steps=1", "data.workers=0", "checkpoint=none", f"output_dir={run}")
    return read_metrics(run)


def _without_llama_factory(benchmark, model):
    """The tests do not install it, so Upslope's own run stands in for its two."""
    ours = functools.cache(benchmark.run_ours)

    def theirs(_, folder, __):
        return ours(folder) | {"steps": [row | {"learning_rate": row["lr"]} for row in ours(folder)["steps"]]}

    return {"RECIPE": benchmark.RECIPE | {"model_name_or_path": model}, "run_ours": ours, "run_theirs": theirs}


def shrink(name, benchmark, model):
    changes = {
        "data_scale": lambda: {"watch": _watch},
        "duration": lambda: {
            "subprocess": _FORKING,
            "MODEL": model,
            "LAYOUTS": benchmark.LAYOUTS[:1],
            "TOLERANCE": math.inf,
        },
        "grpo": lambda: {"download": lambda _: model, "TOKENS": 4, "STEPS": 2},
        "host": lambda: {"SIZES": benchmark.SIZES | {"num_hidden_layers": 2}, "ROUNDS": 1},
        "kernels": lambda: {"CPU_SIZES": ([16, 8], 8, 256), "REPEATS": 1},
        "learning": lambda: {"train": _train_briefly, "TARGET": 0},
        "llama_factory": lambda: _without_llama_factory(benchmark, model),
        "memory": lambda: {"RUNS": [run for run in benchmark.RUNS if run[0] == "deepseek_v3" or "single" in run[2]]},
        "speed": lambda: {"download": lambda _: model, "measure_tflops": lambda *_: 1.0},
        "video": lambda: {"WIDTH": 64, "HEIGHT": 64, "RATE": 2},
    }.get(name, dict)()
    assert changes.keys() <= vars(benchmark).keys()
    vars(benchmark).update(changes)


if __name__ == "__main__":
    model, module = sys.argv.pop(1), sys.argv.pop(1)
    runs = importlib.import_module("benchmarks.runs")
    runs.apart, runs.subprocess = lambda function, *arguments: function(*arguments), _FORKING
    name = module.removeprefix("benchmarks.")
    benchmark = importlib.import_module(module + ".__main__" * (name == "roofline"))
    shrink(name, benchmark, model)
    benchmark.main()
