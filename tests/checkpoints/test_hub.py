"""Hub names, against a stand-in for the client that serves a folder."""

import json

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import errors

import viva_jax as vj
from tests.checkpoints import tools
from tests.checkpoints.helpers import write_raw
from viva_jax.checkpoints.reader import Checkpoint


def bare(kind):
    """The client's errors want a response of its HTTP library, which changes with its version."""
    return kind.__new__(kind)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The repository's folder, and each file that is served with the revision asked for."""
    folder, served = tmp_path / "0123abcd", []
    folder.mkdir()

    def download(repo_id, filename, *, revision, local_files_only):
        failures = {
            "org/gated": bare(errors.GatedRepoError),
            "org/absent": bare(errors.RepositoryNotFoundError),
            "org/offline": errors.LocalEntryNotFoundError("no connection"),
            "org/flaky": RuntimeError("connection reset"),
        }
        if repo_id in failures:
            raise failures[repo_id]
        if revision not in (None, "v2", folder.name):
            raise bare(errors.RevisionNotFoundError)
        if not (folder / filename).exists():
            raise errors.EntryNotFoundError(filename)
        served.append((filename, revision))
        return str(folder / filename)

    def names(repo_id, *, revision):
        return [path.name for path in folder.iterdir()]

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", names)
    return folder, served


def test_only_the_needed_files_are_fetched_and_all_from_one_commit(hub):
    folder, served = hub
    (folder / "config.json").write_text('{"model_type": "llama"}')
    for name in ("a", "b", "consolidated"):
        write_raw(folder / f"{name}.safetensors", {name: np.ones(2, np.float32)})
    index = {"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert Checkpoint("org/model", "v2").config == {"model_type": "llama"}
    assert {name for name, _ in served} == {"config.json"}
    served.clear()
    assert list(vj.import_weights("org/model", revision="v2")) == ["a", "b"]
    needed = ["config.json", "model.safetensors.index.json", "a.safetensors", "b.safetensors"]
    assert served[0] == ("config.json", "v2")
    assert set(served[1:]) == {(name, folder.name) for name in needed}


def test_weights_under_another_name_are_found_and_pickles_are_not_fetched(hub):
    folder, served = hub
    weights = tools.awq().write(folder) / "model.safetensors"
    weights = weights.rename(folder / "awq-4bit.safetensors")
    assert vj.import_weights("org/model")["layer.weight"].format == "int4"
    weights.rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"org/model has neither.*pickled"):
        vj.import_weights("org/model")
    assert "pytorch_model.bin" not in dict(served)


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("org/gated", None, "'org/gated' is gated.*hf auth login"),
        ("org/absent", None, "'org/absent' is not a folder.*check the name"),
        ("org/offline", None, "'org/offline'.*not cached: no connection"),
        ("org/flaky", None, "'org/flaky': connection reset"),
        ("org/model", "v9", "no 'org/model' at revision 'v9'"),
        ("./no/such/folder", None, "no file or folder './no/such/folder'"),
        ("absent.safetensors", None, "no file or folder"),
        ("", None, "no file or folder"),
    ],
)
def test_a_model_out_of_reach_is_an_oserror_that_says_why(hub, name, revision, message):
    with pytest.raises(OSError, match=message):
        vj.import_weights(name, revision=revision)


def test_a_folder_has_no_revisions(tmp_path):
    with pytest.raises(ValueError, match="is for the hub"):
        vj.import_weights(tmp_path, revision="main")
