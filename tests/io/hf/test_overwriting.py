"""Saving into a folder that holds something already."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxq
from tests.helpers import normal
from tests.io.hf.helpers import CHECKPOINTS, config_of, written

W = normal(0, 12, 64)
INT8 = jaxq.quantize(W, axis=0)
SHARDED = {"a.weight": INT8, "b.weight": W}


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def modes(folder):
    return {path.name: path.stat().st_mode & 0o777 for path in folder.iterdir()}


def pickled_model(folder):
    written(folder, {}, {}).joinpath("model.safetensors").rename(folder / "pytorch_model.bin")


def our_shards_and_one_of_theirs(folder):
    jaxq.hf.save(folder, SHARDED, {}, max_shard_bytes=1)
    shutil.copy(CHECKPOINTS / "awq/model.safetensors", folder / "model-00002-of-00002.safetensors")


@pytest.mark.parametrize(
    "fill",
    [
        lambda folder: written(folder, {"a.weight": W}, {}),
        lambda folder: jaxq.hf.save(folder, {"a.weight": W}, {}),
        lambda folder: shutil.copytree(CHECKPOINTS / "ct_int4", folder, dirs_exist_ok=True),
        lambda folder: jaxq.save(folder / "model.safetensors", INT8),
        lambda folder: (folder / "model.safetensors").write_text("a Git LFS pointer"),
        pickled_model,
        our_shards_and_one_of_theirs,
    ],
)
def test_another_model_is_replaced_only_on_request(fill, tmp_path):
    fill(tmp_path)
    before = files(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        jaxq.hf.save(tmp_path, {"c.weight": INT8}, {})
    assert files(tmp_path) == before
    jaxq.hf.save(tmp_path, {"c.weight": INT8}, {}, overwrite=True)
    assert jaxq.hf.load(tmp_path).keys() == {"c.weight"}
    assert files(tmp_path).keys() == {"config.json", "model.safetensors"} | (before.keys() & {"pytorch_model.bin"})


def test_a_float_model_may_replace_the_one_that_was_saved_before(tmp_path):
    for step in 1, 2:
        jaxq.hf.save(tmp_path, {"step": np.int32(step)}, {})
    assert jaxq.hf.load(tmp_path)["step"] == 2


@pytest.mark.parametrize("name", ["config.json", "model-00002-of-00002.safetensors", "."])
def test_what_is_read_only_is_never_replaced(name, tmp_path):
    jaxq.hf.save(tmp_path, SHARDED, {}, max_shard_bytes=1)
    before = files(tmp_path)
    (tmp_path / name).chmod(0o555)
    with pytest.raises(PermissionError, match="read-only"):
        jaxq.hf.save(tmp_path, {"c.weight": INT8}, {}, overwrite=True)
    (tmp_path / name).chmod(0o755)
    assert files(tmp_path) == before


def test_a_folder_with_the_name_of_a_shard_is_never_replaced(tmp_path):
    (tmp_path / "model.safetensors").mkdir()
    with pytest.raises(ValueError, match="is a folder"):
        jaxq.hf.save(tmp_path, SHARDED, {}, overwrite=True)


def test_permissions_are_kept_also_in_other_shards(tmp_path):
    (tmp_path / "plain").touch()
    jaxq.hf.save(folder := tmp_path / "out", SHARDED, {})
    assert set(modes(folder).values()) == {modes(tmp_path)["plain"]}
    (folder / "model.safetensors").chmod(0o600)
    (folder / "config.json").chmod(0o664)
    jaxq.hf.save(folder, SHARDED, {}, max_shard_bytes=1)
    assert {(Path(name).suffix, mode) for name, mode in modes(folder).items()} == {
        (".safetensors", 0o600),
        (".json", 0o664),
    }


def test_a_failure_changes_nothing_and_a_kill_says_how_to_recover(tmp_path, monkeypatch):
    (folder := tmp_path / "model").mkdir()
    (folder / "tokenizer.json").write_text("{}")
    jaxq.hf.save(folder, SHARDED, {}, max_shard_bytes=1)
    before, replace = files(folder), os.replace
    for failing in range(6):
        calls, killed = iter(range(99)), tmp_path / f"killed at {failing}"

        def replace_or_fail(*paths, calls=calls, failing=failing, killed=killed):
            if next(calls) == failing:
                shutil.copytree(folder, killed)
                raise KeyboardInterrupt
            replace(*paths)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(os, "replace", replace_or_fail)
            jaxq.hf.save(folder, {"c.weight": INT8}, {})
        assert files(folder) == before
        if not failing:
            assert jaxq.hf.load(killed).keys() == SHARDED.keys()
            continue
        with pytest.raises(FileNotFoundError, match="A save was killed") as caught:
            jaxq.hf.load(killed)
        source, target = map(Path, re.search("move the files in (.*) into (.*), over", str(caught.value)).groups())
        for path in source.iterdir():
            path.replace(target / path.name)
        np.testing.assert_array_equal(jaxq.hf.load(killed)["c.weight"].int_repr, INT8.int_repr)
    jaxq.hf.save(folder, {"c.weight": W}, config_of(folder))
    assert files(folder).keys() == {"config.json", "model.safetensors", "tokenizer.json"} and not config_of(folder)
