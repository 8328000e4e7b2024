"""Settings from overrides, as train.py would compose them."""

from hydra import compose, initialize_config_dir

from conf.command_line import prepare_arguments
from conf.schema import Settings
from conf.settings import CONFIG_DIR, read_settings


def compose_settings(*overrides: str) -> Settings:
    with initialize_config_dir(str(CONFIG_DIR), version_base="1.3"):
        return read_settings(compose("config", prepare_arguments(list(overrides))), overrides)
