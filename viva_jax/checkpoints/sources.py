"""Where a model's files come from: a folder, or a repository on the Hugging Face Hub."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PureWindowsPath
from typing import Any

from viva_jax.checkpoints.container import Tensor, read_header
from viva_jax.checkpoints.documents import Fields, brief, read_json
from viva_jax.extras import install_hint

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
# Not "model.safetensors", which other tools would open and misread: our matrices are [in, out].
OWN_WEIGHTS = "viva-jax.safetensors"

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_PARALLEL_DOWNLOADS = 4


class Source:
    """A model's files. Those on the hub are downloaded when asked for, all from one commit.

    Attributes:
        name: The folder, file or hub name, as given.
        revision: For the hub, the commit that the files come from.
        folder: Where the files are on this machine.
        unreachable: Why the hub gave no answer, as the end of a message; empty if it did.

    Raises:
        OSError: If there is no such folder, and no such model that the user may download.
    """

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"expected a folder or a hub name, not {brief(source)}")
        self.name, self.revision = os.fspath(source), revision
        path = Path(source).expanduser()
        self._file = path if path.is_file() else None
        self._on_hub = not (self.name and path.exists())
        self.unreachable, self._offline = "", False
        if not self._on_hub:
            if revision is not None:
                raise ValueError(f"revision={revision!r} is for the hub, but {path} is local")
            self.folder = (path.parent if self._file else path).absolute()
            return
        is_name = isinstance(source, str) and _HUB_NAME.fullmatch(source)
        if not is_name or self.name.endswith(".safetensors"):
            raise FileNotFoundError(
                f"there is no file or folder {self.name!r}, and it is not a hub name such as "
                "'HuggingFaceTB/SmolLM2-135M'"
            )
        config = self._download(CONFIG)
        if config is None:
            raise FileNotFoundError(
                f"{self._title} is not a folder, and the hub gave no {CONFIG} for it; check the "
                f"name, and run `hf auth login` if the model is private or gated{self.unreachable}"
            )
        self.folder, self.revision = config.parent, config.parent.name

    def find(self, name: str) -> Path | None:
        """The file of this name, or None."""
        if self._on_hub:
            return self._download(name)
        return self.folder / name if os.path.isfile(self.folder / name) else None

    def require(self, name: str) -> Path:
        """The file of this name, or a `FileNotFoundError`."""
        if (file := self.find(name)) is None:
            raise FileNotFoundError(f"{self.name} has no {name}{self.unreachable}")
        return file

    def weights_file(self) -> Path:
        """The safetensors file, or the index of its shards."""
        if self._file is not None:
            return self._file
        for name in (WEIGHTS, INDEX, OWN_WEIGHTS):
            if file := self.find(name):
                return file
        names = self._names()
        indexes = [name for name in names if name.endswith(".safetensors.index.json")]
        candidates = indexes or [name for name in names if name.endswith(".safetensors")]
        if len(candidates) == 1 and not re.search(r"-\d+-of-\d+\.", candidates[0]):
            return self.require(candidates[0])
        if candidates:
            hint = f"; name one of {brief(candidates)} by its path, or restore the index"
        elif any(name.endswith((".bin", ".pt", ".pth", ".gguf")) for name in names):
            hint = "; pickled and GGUF weights are not read, so convert them to safetensors"
        else:
            hint = self.unreachable
        raise FileNotFoundError(f"{self.name} has neither {WEIGHTS} nor {INDEX}{hint}")

    def read_shards(self, index: Path) -> dict[str, Tensor]:
        """The tensors of all the shards that an index names."""
        places = Fields(read_json(index), str(index)).get("weight_map", dict)
        for name, shard in places.items():
            if not isinstance(shard, str) or not _stays_inside(shard):
                raise ValueError(
                    f"{index} puts tensor {brief(name)} in {brief(shard)}, "
                    "which is outside its folder or not a file name"
                )
        examples = {shard: name for name, shard in places.items()}
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            files = dict(zip(examples, pool.map(self.find, examples), strict=True))
        tensors: dict[str, Tensor] = {}
        for shard, file in files.items():
            if file is None:
                raise FileNotFoundError(
                    f"{index} puts tensor {brief(examples[shard])} in {brief(shard)}, "
                    f"which is missing{self.unreachable}"
                )
            for name, tensor in read_header(file)[0].items():
                if tensors.setdefault(name, tensor) is not tensor:
                    raise tensor.error(f"is also in {tensors[name].file}")
        for name, shard in places.items():
            if name not in tensors or tensors[name].file != files[shard]:
                raise ValueError(f"{index} puts tensor {brief(name)} in {shard}, which lacks it")
        return tensors

    @property
    def _title(self) -> str:
        return repr(self.name) + (f" at revision {self.revision!r}" if self.revision else "")

    def _names(self) -> list[str]:
        if self._on_hub:
            import huggingface_hub

            try:
                names = huggingface_hub.list_repo_files(self.name, revision=self.revision)
                return [name for name in names if "/" not in name]
            except Exception as error:  # offline, in whatever way the HTTP client says so
                self.unreachable = f" ({_first_line(error)})"
        return sorted(path.name for path in self.folder.iterdir() if not path.name.startswith("."))

    def _download(self, name: str) -> Path | None:
        try:
            import huggingface_hub
            from huggingface_hub import errors
        except ImportError:
            raise FileNotFoundError(
                f"{self.name!r} is not a folder, and downloading it needs huggingface-hub; "
                + install_hint("models")
            ) from None
        # Each request to a hub that is out of reach would wait through the client's retries.
        options: Any = {"revision": self.revision, "local_files_only": self._offline}
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name, **options))
        except errors.GatedRepoError:
            raise PermissionError(
                f"{self.name!r} is gated: accept its terms on its page on the hub, then run "
                "`hf auth login` or set HF_TOKEN"
            ) from None
        except errors.RevisionNotFoundError:
            raise FileNotFoundError(f"the hub has no {self._title}; check the revision") from None
        except errors.LocalEntryNotFoundError as error:
            cause = error.__cause__ or error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if status != 404 and not self._offline:
                self.unreachable = f" (not cached: {_first_line(cause)})"
                self._offline = status is None
        except (errors.EntryNotFoundError, errors.RepositoryNotFoundError):
            pass
        except Exception as error:  # the HTTP client's own errors are not OSErrors
            raise OSError(
                f"could not download {name} of {self._title}: {_first_line(error)}"
            ) from error
        return None


def _stays_inside(name: str) -> bool:
    """Judges by the name alone, since the hub's cache is made of links that leave the folder."""
    path = PureWindowsPath(name)  # which knows both separators, and drives
    return bool(path.parts) and not path.anchor and ".." not in path.parts and "\0" not in name


def _first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
