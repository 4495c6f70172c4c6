"""`rm` removes what `list` shows under a name, and nothing else."""

import hashlib
import io
import os
import random
import sys

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store
from support.hub import sha256

from llamahybrid._store import hub
from llamahybrid._store.hub_client import progress_bar

SHARDS = ["Q6_K/m-Q6_K-00001-of-00002.gguf", "Q6_K/m-Q6_K-00002-of-00002.gguf"]


def keep(site, *names, repo="a/b"):
    """As another program would."""
    site.upload(*names)
    return [hf_hub_download(repo, name) for name in names]


def test_a_name_that_is_not_listed_removes_nothing(site):
    keep(site, "m-UD-Q4_K_M.gguf")
    for name in ("a/b:Q4_K_M", "a/b:UD", "a/b:", "a/c"):
        with pytest.raises(ValueError, match=r"the cache holds a/b:UD-Q4_K_M|no GGUF of a/c"):
            site.rm(name)
    assert site.kept() == ["m-UD-Q4_K_M.gguf"]


def test_a_split_quant_is_not_taken_for_its_namesake(site):
    keep(site, *SHARDS, "m-UD-Q6_K.gguf")
    with pytest.raises(ValueError, match="name one after a colon"):
        site.rm("a/b")
    site.rm("a/b:q6_k")
    assert site.kept() == ["m-UD-Q6_K.gguf"]


def test_the_last_quant_takes_only_its_own_companions(site):
    others = ["imatrix.gguf", "m-imatrix-IQ4_XS.gguf", "mmproj-F32.gguf"]
    keep(site, "m-Q8_0.gguf", "mmproj-F16.gguf", *others)
    assert [*site.rows()] == ["a/b:imatrix", "a/b:Q8_0", "a/b:IQ4_XS", "a/b:mmproj-F32"]
    assert site.list().count("with vision (shared)") == 2
    site.rm("a/b:Q8_0")
    assert site.kept() == sorted([*others, "mmproj-F16.gguf"])
    site.rm("a/b:IQ4_XS")
    assert site.kept() == ["imatrix.gguf", "mmproj-F32.gguf"]


@pytest.mark.parametrize("seed", range(3))
def test_each_name_removes_its_own_files_and_frees_its_size(seed, site, either_layout):
    names = (
        "m-Q6_K m-UD-Q6_K n-Q6_K old/m-Q6_K m-imatrix-Q6_K mtp-m-Q8_0 eagle3-m-Q6_K mmproj-F16 m"
    )
    chosen = (chance := random.Random(seed)).sample([f"{name}.gguf" for name in names.split()], 6)
    keep(site, *chosen, *SHARDS)
    keep(site, "config.json")
    site.upload(chosen[0], text="second")
    hf_hub_download("a/b", chosen[0])

    def files():
        paths = site.cache.glob("*/snapshots/*/**/*.*")
        return {"/".join(path.relative_to(site.cache).parts[3:]) for path in paths}

    while rows := site.rows():
        row, before, n_bytes = chance.choice([*rows.values()]), files(), site.bytes_kept()
        site.rm(row["name"])
        assert before - files() == set(row["files"])
        assert n_bytes - site.bytes_kept() == row["size_bytes"]
    assert files() == {"config.json"}


def test_each_listed_name_loads_its_own_model(site):
    keep(site, "m-Q6_K.gguf", "n-Q6_K.gguf", "old/n-Q6_K.gguf", "m-UD-Q6_K.gguf", *SHARDS)
    rows = site.rows()
    assert len(rows) == 5
    for name, row in rows.items():
        assert hub.download_named(name) == hub.download_named(name, offline=True) == row["path"]


def test_all_leaves_a_fork_alone_and_the_cache_in_order(site):
    keep(site, "m-Q8_0.gguf", "m-Q2_K.gguf", "mmproj-F16.gguf")
    hf_hub_download("c/d", "m-Q8_0.gguf")
    site.rm("A/B", "--all")
    cache = scan_cache_dir(site.cache)
    assert [repo.repo_id for repo in cache.repos] == ["c/d"] and not cache.warnings
    assert [*site.rows()] == ["c/d:Q8_0"]


def test_a_file_in_the_shared_store_is_freed_with_its_last_user(site):
    site.upload("m-Q8_0.gguf")
    for repo in ("a/b", "c/d"):
        blob = os.path.realpath(hf_hub_download(repo, "m-Q8_0.gguf"))
        # What the library does after a download through Xet, which the stand-in does not speak.
        assert publish_blob_to_shared_store(
            blob_path=blob, xet_hash="f" * 64, cache_dir=site.cache, expected_size=1000
        )
    assert "is not freed" in site.rm("a/b:Q8_0") and site.bytes_kept() == 1000
    assert site.text_of(hub.download_named("c/d", offline=True)) == "first"
    assert "is not freed" not in site.rm("c/d:Q8_0") and site.bytes_kept() == 0


def test_a_blob_that_cannot_be_deleted_is_an_error_and_stays_listed(site, monkeypatch):
    def in_use(path):
        raise PermissionError(path)

    keep(site, "m-Q8_0.gguf")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="it is in use"):
        patch.setattr(os, "remove", in_use)
        site.rm("a/b:Q8_0")
    assert site.rows()["a/b"]["size_bytes"] == 1000


def test_a_blob_that_was_deleted_by_hand_does_not_hide_the_other_models(site):
    gone, _ = keep(site, "m-Q2_K.gguf", "m-Q8_0.gguf")
    os.remove(os.path.realpath(gone))  # noqa: PTH107
    (site.cache / "models--a--b/refs/dev").write_text("d" * 40)
    assert [*site.rows()] == ["a/b:Q8_0"] and hub.download_named("a/b", offline=True)
    site.rm("a/b:Q8_0")
    assert site.bytes_kept() == 0


@pytest.mark.parametrize("linked", [True, False])
def test_what_the_first_release_downloaded_is_listed_loaded_and_removed(linked, site):
    commit = site.upload("m-Q8_0.gguf", "m-Q2_K.gguf", *SHARDS)
    folder = site.cache / "models--a--b"
    for name, at in [("m-Q8_0.gguf", commit), (SHARDS[0], "a" * 40), (SHARDS[1], commit)]:
        path, blob = folder / "snapshots" / at / name, folder / "blobs" / sha256(site.files[name])
        for each in (path, blob, folder / "refs/main"):
            each.parent.mkdir(parents=True, exist_ok=True)
        (blob if linked else path).write_bytes(site.files[name].read_bytes())
        if linked:
            path.symlink_to(os.path.relpath(blob, path.parent))
    (folder / "refs/main").write_text(commit)
    for repo in (folder, site.cache / "models--c--d"):
        (repo / "blobs").mkdir(parents=True, exist_ok=True)
        (repo / "blobs" / f"{sha256(site.files['m-Q2_K.gguf'])}.partial").write_bytes(b"GGUF")
    theirs = folder / "blobs" / f"{hashlib.sha256().hexdigest()}.0.incomplete"
    theirs.write_text("a part of a safetensors file")

    rows = site.rows()
    assert [name for name in rows if not rows[name]["path"]] == ["a/b:Q6_K", "a/b", "c/d"]
    assert hub.download_named("a/b:Q8_0") == site.pull("a/b:Q8_0") == rows["a/b:Q8_0"]["path"]
    assert not site.conduct.starts
    site.pull("a/b:Q2_K")
    assert [*site.rows()] == ["a/b:Q6_K", "a/b:Q2_K", "a/b:Q8_0", "c/d"]
    for name in site.rows():
        site.rm(name)
    assert site.bytes_kept() == 0 and theirs.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="its file names have no control characters")
def test_a_files_name_stays_text(site):
    site.upload("\x1b[2J[red]\x9b\x07[blink]\n:smile:.gguf")
    shown = r"\x1b[2J[red]\x9b\x07[blink]\n:smile:"
    for printed in (site.pull("a/b") + "\n", site.list(), site.rm(f"a/b:{shown}")):
        assert shown in printed and printed[:-1].isprintable()
    assert not site.kept()


def test_a_progress_bar_shows_a_name_as_text():
    """A download through Xet gives it the file's name."""
    progress_bar()(desc="\x1b[2J", total=1, file=(screen := io.StringIO()), disable=False).close()
    assert r"\x1b[2J" in screen.getvalue() and "\x1b" not in screen.getvalue()
