"""Lets Hydra read a YAML file that Windows saved, with a byte order mark or in UTF-16."""

import json
from pathlib import Path

from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from conf.errors import UserError


class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra's registry keeps the first class of this name. With a mark, Hydra's own misses `# @package`."""

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        if not path.is_file():
            return super().load_config(config_path)
        content = path.read_bytes()
        try:
            text = content.decode(json.detect_encoding(content))
        except UnicodeError:
            raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        return ConfigResult(self.provider, f"file://{self.path}", OmegaConf.create(text), self._get_header_dict(text))


def accept_windows_files() -> None:
    SourcesRegistry.instance().types["file"] = FileConfigSource
