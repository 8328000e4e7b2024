"""Proves a model with no line in `FAMILIES` before launch: its tiny twin must equal the stock one under the layout."""

import functools
import hashlib
import json
import logging
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from huggingface_hub import cached_assets_path
from torch import Tensor
from transformers.utils.logging import disable_progress_bar

from conf.environment import Rank
from conf.errors import Died, RunError
from data.batch import collate
from data.order import Cursor
from data.samples import RowSize, Sample
from data.schedule import Step, Window
from launchers.local import LocalLauncher
from models.derived import as_causal, quietly, spell_failure
from models.families import experts_a_token
from models.loading import build_model
from models.source import ModelFiles
from models.spec import ModelSpec
from models.twin import VOCABULARY, draw_twin, shrink
from ops.device import set_patience, start_device
from ops.linear import local
from ops.registry import KERNELS, Kernels
from ops.selection import portable_kernel
from parallel.layout import Layout, balance
from parallel.mesh import Mesh
from parallel.shards import local_box
from run_folder.files import spell_count
from training.engine import Engine
from training.sampling import Prompt, Sampling, sample
from training.tasks import SupervisedFineTuning

TOLERANCE = 1e-4
_MOST_RANKS = 8
_LENGTHS = ((21, 6), (13, 9))  # of a packed and of a padded micro-batch's samples: within a twin's windows, and past
_PROMPT, _NEW_TOKENS = 4, 3
_PATIENCE = timedelta(minutes=10)
_EXPECTED, _PASSED = "expected.pt", "passed"
_CODE = ("ops/**/*.py", "parallel/**/*.py", "models/**/*.py", "training/**/*.py", "data/prefixes.py")

log = logging.getLogger("upslope")


class NoTwin(Exception):
    """The stock model itself does not run on the shrunk config, so nothing can be shown."""


@dataclass(frozen=True)
class Job:
    """What of a job the proof depends on, beside its model."""

    layout: Layout
    kernels: Kernels
    packs: bool = True
    decodes: bool = True


@dataclass(frozen=True)
class Trial:
    """A model's twin, and the job cut down for it."""

    twin: ModelSpec
    job: Job

    @classmethod
    def of(cls, model: ModelSpec, job: Job, folder: Path) -> "Trial":
        with _by_stock_code():
            tiny = shrink(as_causal(model.files.config))
        keys = model.keys.model_copy(update={"path": str(folder), "vision_path": None, "revision": None, "freeze": []})
        files = ModelFiles(tiny, {}, folder, None, None, None, derived=model.files.derived)
        kernels = {
            key: KERNELS[key][0] if one.name == "eager" else portable_kernel(key) for key, one in job.kernels.items()
        }
        layout = _shrunk(job.layout if model.dimensions.experts else replace(job.layout, ep=1), model.dimensions.layers)
        return cls(ModelSpec(keys, None, model.data, 0, files), replace(job, layout=layout, kernels=kernels))

    @property
    def folder(self) -> Path:
        return Path(str(self.twin.files.folder))

    def digest(self) -> str:
        files, names = self.twin.files, [kernel.name for kernel in self.job.kernels.values()]
        subject = [json.dumps(files.config), files.derived, replace(self.job, kernels={}), names, _digest_code()]
        return hashlib.sha256(repr(subject).encode()).hexdigest()

    def write(self) -> None:
        with _by_stock_code():
            _write_twin(self.twin.files.config, self.folder, self.job)


def disproof(model: ModelSpec, job: Job) -> str | None:
    """Why the model must not run so. None: it is proved, now or earlier."""
    with tempfile.TemporaryDirectory(prefix="upslope-") as scratch:
        trial = Trial.of(model, job, Path(scratch))
        name, layout = trial.digest(), trial.job.layout
        with suppress(OSError):
            if (cached_assets_path("upslope", "proofs") / name).exists():
                return None
        kind = model.files.config["model_type"]
        log.info(f"Checking a tiny {kind} against stock transformers, on {spell_count(layout.world_size, 'CPU rank')}")
        trial.write()
        if reason := run_trials([trial])[0]:
            return reason
    with suppress(OSError):  # then the next job proves it again
        (cached_assets_path("upslope", "proofs") / name).touch()
    return None


def run_trials(trials: list[Trial]) -> list[str | None]:
    """Written ones, under one layout but for its layers. A failure ends the ranks, and new ones take the rest."""
    reasons, layout = list[str | None](), trials[0].job.layout
    (launcher := LocalLauncher()).prepare("cpu", {}, ("ops.npu.absent", "torch._dynamo", __name__))
    while waiting := trials[len(reasons) :]:
        try:
            launcher.launch(_try_on_rank, waiting, layout.world_size)
            reasons += [None] * len(waiting)
        except Died as error:  # which says nothing of the model
            raise RunError(f"A tiny version of the model could not be run on this machine's CPU. {error}") from None
        except RunError as error:
            reasons += [None for trial in waiting if (trial.folder / _PASSED).exists()]
            reasons.append(f"a tiny version of it fails under {layout.describe()}: {spell_failure(error)}")
    return reasons


@contextmanager
def _by_stock_code() -> Iterator[None]:
    try:
        with quietly(), torch.enable_grad():
            yield
    except Exception as error:  # an unknown model raises any kind
        raise NoTwin(f"a tiny version of it fails: {spell_failure(error)}") from None


def _shrunk(layout: Layout, layers: int) -> Layout:
    axes: dict[str, Any] = {axis: min(getattr(layout, axis), 2) for axis in ("tp", "pp", "cp", "ep", "virtual_stages")}
    axes["dp"] = min(layout.dp, 2, _MOST_RANKS // (axes["tp"] * axes["pp"] * axes["cp"]))
    small = replace(layout, **axes, nodes=1, shard_size=min(layout.shard_size, 2), micro_batch_size=1)
    return replace(small, offload_optimizer=False).with_stage_layers(balance(layers, small.stages, 1, 0, 0))


@functools.cache
def _digest_code() -> list[str]:
    root = Path(__file__).parents[1]
    files = sorted([Path(__file__), *(path for pattern in _CODE for path in root.glob(pattern))])
    return [
        torch.__version__,
        transformers.__version__,
        hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest(),
    ]


def _samples(replica: int) -> list[list[Sample]]:
    """All start with one prompt, which a pack computes once."""
    draw = np.random.default_rng(replica).integers
    prompt = Sample.of_prompt(draw(VOCABULARY, size=_PROMPT))
    return [[prompt.followed_by(draw(VOCABULARY, size=n - _PROMPT)) for n in own] for own in _LENGTHS]


def _write_twin(tiny: dict[str, Any], folder: Path, job: Job) -> None:
    """Stock code saves it, and gives what is expected of it. It sees each sample alone."""
    disable_progress_bar()
    stock, samples = draw_twin(tiny), [one for n in range(job.layout.dp) for batch in _samples(n) for one in batch]
    labels, tokens, loss = sum(int(one.labelled.sum()) for one in samples), sum(len(one.ids) for one in samples), 0.0
    for ids in (torch.from_numpy(one.ids) for one in samples):
        output = stock(input_ids=ids[None], use_cache=False)
        own = F.cross_entropy(output.logits[0, _PROMPT - 1 : -1], ids[_PROMPT:], reduction="sum") / labels
        own = own + _balancing(stock, output) * len(ids) / tokens
        own.backward()
        loss += own.item()
    gradients = {name: weight.grad for name, weight in stock.named_parameters() if weight.grad is not None}
    torch.save((loss, gradients, [_continue(stock, one) for one in samples[: 2 * job.decodes]]), folder / _EXPECTED)
    stock.save_pretrained(folder)


def _balancing(stock: Any, output: Any) -> Any:
    """The model's own function, on each layer by itself."""
    if not getattr(text := stock.config.get_text_config(), "output_router_logits", False):
        return 0.0
    imbalance, top_k = vars(sys.modules[type(stock).__module__])["load_balancing_loss_func"], experts_a_token(text)
    losses = [imbalance((logits,), logits.shape[-1], top_k) for logits in output.router_logits]
    return text.router_aux_loss_coef * sum(losses) / len(losses)


@torch.no_grad()
def _continue(stock: Any, prompt: Sample) -> list[float]:
    """The log-probabilities of the likeliest tokens."""
    ids, log_probs = torch.from_numpy(prompt.ids), list[float]()
    for _ in range(_NEW_TOKENS):
        best, token = stock(input_ids=ids[None], use_cache=False).logits[0, -1].log_softmax(0).max(0)
        ids, log_probs = torch.cat([ids, token[None]]), [*log_probs, best.item()]
    return log_probs


def _try_on_rank(trials: list[Trial], rank: Rank) -> None:
    mesh = Mesh(trials[0].job.layout, start_device("cpu", rank, False, _PATIENCE))
    set_patience(_PATIENCE)
    torch.set_num_threads(1)
    for trial in trials:
        mesh.layout = trial.job.layout
        _check(trial.twin.with_weights(), trial.job, trial.folder, mesh)
        mesh.all_gather_object("passed")
        (trial.folder / _PASSED).touch()
    torch.distributed.destroy_process_group()


def _check(twin: ModelSpec, job: Job, folder: Path, mesh: Mesh) -> None:
    with quietly():
        stage = build_model(twin, mesh, job.kernels, torch.float32, vision=None, trains=True, generates=job.decodes)
        sizes = [RowSize.of(0, batch) for replica in range(job.layout.dp) for batch in _samples(replica)]
        batches = [collate(batch, None, job.packs and not n, None) for n, batch in enumerate(_samples(mesh.dp_rank))]
        step = Step(Window(0, Cursor()), sizes, [], batches)
        metrics, norm = Engine(stage, 0, 0, dropout=False).compute_gradients(SupervisedFineTuning(), step, 1)
        prompts = [Prompt(Sample.of_prompt(one.ids), "") for one in _samples(0)[0] if job.decodes]
        written = [one.log_probs for (one,) in sample(stage, prompts, Sampling(_NEW_TOKENS, frozenset()))]
    loss, gradients, log_probs = torch.load(folder / _EXPECTED)
    errors = _gradient_errors(stage.own_parameters(), gradients) | {
        "the loss": abs(metrics["loss"] / loss - 1),
        "the gradient norm": abs(norm / float(torch.stack([one.norm() for one in gradients.values()]).norm()) - 1),
        "decoding": float(np.abs(np.subtract(written, log_probs)).max(initial=0)),
    }
    for what, error in errors.items():
        if not error <= TOLERANCE:
            raise RunError(f"{what} differs from the stock model's by {error:.1e}")


def _gradient_errors(weights: dict[str, Any], gradients: dict[str, Tensor]) -> dict[str, float]:
    # Some gradients are zero in theory, a key bias's for one. Their rounding noise is no scale to measure by.
    least_scale, errors = 0.01 * max(float(gradient.abs().max()) for gradient in gradients.values()), {}
    for name, weight in weights.items():
        expected = gradients.get(name, torch.zeros(weight.shape)).view(weight.shape)
        difference = expected[local_box(weight)] - (0 if weight.grad is None else local(weight.grad))
        if difference.numel():
            scale = max(float(expected.abs().max()), least_scale)
            errors[f"the gradient of {name}"] = float(difference.abs().max()) / scale
    return errors
