"""A model's config, from a folder or the hub, without its weights."""

import dataclasses
import os

from viva_jax.checkpoints.documents import read_json
from viva_jax.checkpoints.sources import CONFIG, Source
from viva_jax.models.config import Config


def read_config(source: str | os.PathLike[str], revision: str | None = None) -> Config:
    """Reads `config.json`, and adds the stop tokens of `generation_config.json` if there is one."""
    files = Source(source, revision)
    values = read_json(files.require(CONFIG))
    try:
        config = Config.from_dict(values)
    except ValueError as error:
        raise ValueError(f"{files.name}/{CONFIG}: {error}") from None
    if (path := files.find("generation_config.json")) is None:
        return config
    stops = read_json(path).get("eos_token_id")
    stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
    try:
        added = (token for token in stops if token not in config.eos_token_id)
        return dataclasses.replace(config, eos_token_id=(*config.eos_token_id, *added))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
