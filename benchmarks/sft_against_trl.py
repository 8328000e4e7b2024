"""Full fine-tuning beside TRL's SFTTrainer, on the same tokens and labels.

    python -m benchmarks.sft_against_trl ALPACA_FILE

Each trainer runs in a process of its own, in turns, and its first step is left out as warm-up.
"""

import argparse
import itertools
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download

from benchmarks.settings import compose_settings
from data.parser import Parser
from data.sources.stream import Stream
from models.processing import load_encoder
from ops.device import peak_memory_mib

ROWS_A_STEP = 8
MAX_LENGTH = 1024
LEARNING_RATE = 2e-5
LOSS_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Run:
    losses: list[float]
    seconds: list[float]
    peak_mib: float


def tokenise(model: Path, data: Path, rows: int) -> list[dict[str, list[int]]]:
    keys = compose_settings(f"data.max_length={MAX_LENGTH}").data
    encoder, _ = load_encoder(model, json.loads((model / "config.json").read_text()), keys)
    source = Stream(str(data), [data], Parser(keys, "chat", vision=False))
    samples = [encoder.encode(source.read(record)) for record in itertools.islice(source.records(), rows)]
    return [
        {"input_ids": sample.ids.tolist(), "labels": (sample.ids * sample.labelled - 100 * ~sample.labelled).tolist()}
        for sample in samples
    ]


def run_upslope(model: Path, data: Path, steps: int, tokens: list[int]) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "model.path": model,
            "data.path": data,
            "data.max_length": MAX_LENGTH,
            "data.shuffle": False,
            "parallel": "single",
            "train.global_batch_size": ROWS_A_STEP,
            "train.max_steps": steps,
            "train.precision": "fp32",
            "optimizer.lr": LEARNING_RATE,
            "scheduler": "constant",
            "scheduler.warmup_ratio": 0,
            "checkpoint": "none",
            "stages": "[train]",
            "output_dir": folder,
        }
        script = Path(__file__).parents[1] / "train.py"
        arguments = [f"{key}={value}" for key, value in options.items()]
        subprocess.run([sys.executable, script, *arguments], check=True, stdout=subprocess.DEVNULL)
        rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    if [row["tokens"] for row in rows] != tokens:
        raise SystemExit("The trainers did not see the same tokens. Use a file whose rows fit the length limit.")
    seconds = [row["tokens"] / row["tokens_per_s"] for row in rows]
    return Run([row["loss"] for row in rows], seconds, rows[-1]["peak_memory_mib"])


def run_trl(model: Path, samples: list[dict[str, list[int]]]) -> Run:
    """TRL at its best on a CPU: one sample a micro-batch, so no padding, and no recomputation."""
    import datasets
    import transformers
    import trl

    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    ends, losses = [], []

    class Watch(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            if "loss" in logs:
                losses.append(float(logs["loss"]))
                ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        config = trl.SFTConfig(
            output_dir=folder,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=ROWS_A_STEP,
            activation_checkpointing=False,
            bf16=False,
            max_length=MAX_LENGTH,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            adam_beta2=0.95,
            optim="adamw_torch_fused",
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            dataloader_pin_memory=torch.accelerator.is_available(),
            model_init_kwargs={"dtype": torch.float32},
        )
        trainer = trl.SFTTrainer(str(model), config, train_dataset=datasets.Dataset.from_list(samples))
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(Watch())
        trainer.train()
    return Run(losses, [b - a for a, b in itertools.pairwise(ends)], peak_memory_mib(trainer.args.device))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a file of text conversations")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model = Path(options.model)
    if not model.is_dir():
        model = Path(
            snapshot_download(options.model, allow_patterns=["*.json", "*.txt", "*.jinja", "model*.safetensors"])
        )
    samples = tokenise(model, options.data, options.steps * ROWS_A_STEP)
    lengths = [len(sample["input_ids"]) for sample in samples]
    tokens = [sum(lengths[start : start + ROWS_A_STEP]) for start in range(0, len(lengths), ROWS_A_STEP)]

    runs: dict[str, list[Run]] = {"Upslope": [], "TRL": []}
    for _ in range(options.rounds):
        runs["Upslope"].append(run_upslope(model, options.data, options.steps, tokens))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs["TRL"].append(process.submit(run_trl, model, samples).result())

    speeds = {}
    print(f"{sum(tokens[1:]):,} unpadded tokens in {len(tokens) - 1} timed steps")
    for name, rounds in runs.items():
        each = [sum(tokens[1:]) / sum(run.seconds[1:]) for run in rounds]
        speeds[name] = statistics.median(each)
        print(
            f"{name:<8}{speeds[name]:7.1f} tokens/s ({min(each):.1f}-{max(each):.1f})  "
            f"peak {max(run.peak_mib for run in rounds):,.0f} MiB  losses {[round(x, 5) for x in rounds[0].losses]}"
        )
    ours = runs["Upslope"][0].losses
    pairs = (pair for rounds in runs.values() for run in rounds for pair in zip(ours, run.losses, strict=True))
    gap = max(abs(loss - other) / other for loss, other in pairs)
    print(f"Upslope / TRL: {speeds['Upslope'] / speeds['TRL']:.2f}x; losses agree within {gap:.1e}")
    if gap > LOSS_TOLERANCE:
        raise SystemExit("The losses disagree, so the speeds are not comparable.")


if __name__ == "__main__":
    main()
