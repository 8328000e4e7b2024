"""What the ranks' server imports for the tests, so that thousands of ranks need not."""

import importlib

import PIL.Image
import transformers

from tests.support.tiny_models import CONFIGS, DERIVED

_MODULES = "stages.rehearse stages.evaluate torch._dynamo torch.utils.tensorboard models.vision.qwen pytest av"

for name in [*_MODULES.split(), "tests.support.jobs", "tests.support.reference", "tests.support.tuning"]:
    importlib.import_module(name)
for config in (CONFIGS | DERIVED).values():
    if config["model_type"] in transformers.CONFIG_MAPPING:
        transformers.MODEL_MAPPING.get(transformers.CONFIG_MAPPING[config["model_type"]], None)
PIL.Image.init()
