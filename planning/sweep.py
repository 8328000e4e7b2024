"""Checks every job of a sweep before the first one starts."""

from typing import Any

from hydra import compose
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import CompactHydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from conf.command_line import explain_hydra_error
from conf.environment import added_environment
from conf.errors import UserError
from conf.settings import read_settings
from planning.checks import check_settings


class CheckSweep(Callback):
    def on_multirun_start(self, config: DictConfig, config_name: str | None = None, **_: Any) -> None:
        if not config.hydra.sweeper._target_.endswith(".BasicSweeper"):
            return  # other sweepers choose their jobs as they go
        parser = OverridesParser.create(GlobalHydra.instance().config_loader())
        swept = [f"{key}={value}" for key, value in (config.hydra.sweeper.params or {}).items()]
        overrides = parser.parse_overrides([*swept, *config.hydra.overrides.task])
        for job in BasicSweeper.split_arguments(overrides, None)[0]:
            try:
                composed = compose(config_name, job)
                # Hydra's own values, such as the job's number, do not exist yet.
                if "${hydra:" not in OmegaConf.to_yaml(composed):
                    settings = read_settings(composed, job)
                    with added_environment(settings.hardware.env):
                        check_settings(settings)
            except (UserError, CompactHydraException) as error:
                mistake = error if isinstance(error, UserError) else explain_hydra_error(error)
                # Hydra would turn a callback's exception into a warning.
                UserError(f"In the sweep's job with {' '.join(job)}: {mistake}").exit()
