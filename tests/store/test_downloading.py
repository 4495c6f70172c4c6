"""What is downloaded and what is loaded, while the hub changes or fails."""

import argparse
import contextlib
import shutil
import socket
import socketserver
import threading
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from support.hub import PAGE, sha256
from support.processes import run_command

from llamahybrid import Llama
from llamahybrid._cli import downloads, quants
from llamahybrid._settings.load import LoadSettings
from llamahybrid._store import repository
from llamahybrid._store.repository import Repository

MODEL = "m-Q4_K_M.gguf"
SHARDS = ["m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"]


class Unloaded(Llama):
    def __new__(cls, model_path):
        return model_path


def pretrained(filename="*Q4_K_M*", repo="a/b", **options):
    """The path that Llama would load."""
    return Unloaded.from_pretrained(repo, filename, **options)


def served(name):
    args = argparse.Namespace(hf_repo=name, hf_file=None, hf_token=None, offline=False)
    return downloads.download(args, LoadSettings(), with_vision=True)


@contextlib.contextmanager
def without_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


@pytest.mark.parametrize(
    ("fault", "path"),
    [(401, ""), (429, ""), (503, ""), ("stall", ""), (429, "/tree/"), ("trickle", "/tree/")],
)
def test_a_kept_model_starts_whatever_the_hub_does(fault, path, site, monkeypatch):
    site.upload(MODEL)
    kept, local = site.pull("a/b"), pretrained(local_dir=site.folder / "d")
    site.conduct.fault, site.conduct.faulty_path = fault, path
    monkeypatch.setattr(repository, "KEPT_SECONDS", 0.05)
    monkeypatch.setattr(repository, "UPDATE_SECONDS", 0.05)
    started = time.monotonic()
    assert served("a/b").model == served("a/b:q4_k_m").model == pretrained() == kept
    assert pretrained(local_dir=site.folder / "d") == local
    with pytest.warns(UserWarning, match="may be out of date"):
        assert site.pull("a/b") == kept
    assert time.monotonic() - started < 20


@pytest.mark.extended
def test_a_stalled_hub_holds_up_neither_the_start_nor_the_exit(site, tiny):
    site.files[MODEL] = tiny("qwen3moe")
    site.pull("a/b")
    site.conduct.fault, started = "trickle", time.monotonic()
    chat = run_command("chat", "a/b", "-p", "Hi", "-n", 1, env=site.environment, errors="replace")
    assert chat.returncode == 0 and time.monotonic() - started < 60


@pytest.mark.parametrize("fault", [401, 429, pytest.param("stall", marks=pytest.mark.extended)])
def test_a_kept_model_starts_without_a_vision_file_that_is_not_sent(fault, site):
    site.upload(MODEL, "mmproj-F16.gguf")
    kept = site.pull("a/b", "--no-mmproj")
    site.conduct.fault, site.conduct.faulty_path = fault, "/resolve/"
    with pytest.warns(UserWarning, match="starts without mmproj-F16.gguf"):
        assert served("a/b") == (kept, None, None)
    site.conduct.fault = None
    assert served("a/b").vision.endswith("mmproj-F16.gguf")


def test_a_kept_model_outlives_its_place_on_the_hub(site):
    site.upload(MODEL)
    kept = site.pull("a/b")
    site.upload("renamed-Q4_K_M.gguf", without=[MODEL])
    assert served("a/b").model == served("a/b:Q4_K_M").model == pretrained() == kept
    assert site.pull("a/b:Q4_K_M").endswith("renamed-Q4_K_M.gguf")


def test_a_loose_name_does_not_take_a_kept_model_for_the_hubs(site):
    site.upload(MODEL, "m-UD-Q4_K_M.gguf")
    site.pull("a/b:UD-Q4_K_M")
    assert Path(served("a/b:Q4_K_M").model).name == MODEL


def test_a_model_that_is_not_kept_gets_the_hubs_error(site):
    site.upload(MODEL, *SHARDS)
    site.pull("a/b")
    site.conduct.fault = 429
    with pytest.raises(OSError, match=f"the hub answers 429; name one of the kept files: {MODEL}"):
        served("a/b:Q8_0")


def test_with_no_quant_named_the_kept_one_serves(site):
    site.upload(MODEL, "m-UD-Q4_K_XL.gguf")
    kept = site.pull("a/b:UD-Q4_K_XL")
    with without_warnings():
        assert pretrained(None) == served("a/b").model == served("A/B").model == kept
    assert len(site.conduct.starts) == 1


def test_a_quant_from_an_older_commit_is_found_offline(site):
    site.upload(MODEL, *SHARDS)
    older = site.pull("a/b:Q8_0")
    site.upload("README.md")
    newer = site.pull("a/b:Q4_K_M")
    assert pretrained("*Q8_0*", local_files_only=True) == older
    assert try_to_load_from_cache("a/b", MODEL) == newer  # as other programs would look for it


def test_a_new_upload_between_two_connections_is_not_mixed_in(site, monkeypatch):
    def upload_again():
        site.conduct.on_download = site.conduct.last_byte = None
        site.upload(MODEL, text="second")

    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 10)
    site.upload(MODEL)
    site.conduct.last_byte, site.conduct.on_download = 40, upload_again
    assert site.text_of(site.pull("a/b")) == "first" and site.conduct.starts == [0, 40]


def test_a_commit_between_two_shards_is_not_mixed_in(site, either_layout):
    site.upload(*SHARDS)
    site.conduct.on_download = lambda: site.upload(*SHARDS, text="second")
    first = Path(site.pull("a/b:Q8_0"))
    assert [site.text_of(first.with_name(shard)) for shard in SHARDS] == ["first", "first"]
    assert site.rows()["a/b:Q8_0"]["path"] == str(first) and site.bytes_kept() == 2000


@pytest.mark.parametrize("folder", [None, "d"])
def test_a_file_that_arrives_damaged_is_not_kept(folder, site, either_layout):
    site.upload(MODEL)
    sha256(path := site.files[MODEL])  # which the hub remembers
    path.write_bytes(path.read_bytes().replace(b"first", b"fir5t"))
    with pytest.raises(OSError, match="arrived damaged"):
        pretrained(local_dir=folder and site.folder / folder)
    assert not list(site.folder.rglob("*.gguf")) and site.bytes_kept() == 0


def test_pull_mends_a_damaged_file(site, either_layout):
    site.upload(MODEL)
    path = Path(site.pull("a/b"))
    path.write_bytes(path.read_bytes().replace(b"first", b"fir5t"))
    assert site.text_of(site.pull("a/b")) == "first" and site.bytes_kept() == 1000


def test_a_new_upload_is_fetched_by_pull_and_the_old_one_is_counted(site, either_layout):
    site.upload(MODEL)
    site.pull("a/b")
    site.upload(MODEL, text="second")
    with pytest.warns(UserWarning, match="newer upload.*llamahybrid pull a/b"):
        assert site.text_of(served("a/b").model) == "first"
    assert site.text_of(site.pull("a/b")) == "second"
    (row,) = site.rows().values()
    assert (row["size_bytes"], row["old_bytes"]) == (site.bytes_kept(), 1000) == (2000, 1000)
    assert "old versions" in site.list() and "old versions" in site.rm("a/b:Q4_K_M", "--old")
    assert site.text_of(pretrained(local_files_only=True)) == "second" and site.bytes_kept() == 1000
    with pytest.raises(ValueError, match="no old version"):
        site.rm("a/b:Q4_K_M", "--old")


@pytest.mark.parametrize("squashed", [False, True])
def test_an_edit_of_the_readme_fetches_nothing(squashed, site, either_layout):
    site.upload(MODEL)
    site.pull("a/b")
    site.upload("README.md")
    if squashed:
        site.conduct.history.clear()
    with without_warnings():
        paths = [served("a/b").model, pretrained(), pretrained(revision="main"), site.pull("a/b")]
    assert {*map(site.text_of, paths)} == {"first"}
    assert len(site.conduct.starts) == 1 and site.bytes_kept() == 1000


@pytest.mark.parametrize("cause", ["shards", "another's part", "a new upload"])
def test_a_download_that_cannot_fit_does_not_start(cause, site, either_layout, monkeypatch):
    site.upload(MODEL, *SHARDS)
    site.pull("a/b:Q8_0" if cause == "a new upload" else "a/b")
    if cause == "another's part":
        (site.cache / "models--a--b/blobs/0.partial").write_bytes(bytes(5000))
    site.upload(*SHARDS, text="other")
    site.conduct.starts.clear()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1500))
    with pytest.raises(OSError, match=r"needs [\d.]+ GB more in .* HF_HOME"):
        site.pull("a/b:Q8_0")
    assert not site.conduct.starts


@pytest.mark.parametrize("folder", [None, "d"])
def test_a_revision_is_obeyed(folder, site, either_layout):
    def text(**options):
        return site.text_of(pretrained(local_dir=folder and site.folder / folder, **options))

    first = site.upload(MODEL)
    site.conduct.refs["v2"] = site.upload(MODEL, text="second")
    site.upload(MODEL, text="third")
    assert text(revision=first) == text(revision=first, local_files_only=True) == "first"
    assert text(revision="v2") == text(revision="v2", local_files_only=True) == "second"
    with pytest.raises(OSError, match="not in the cache"):
        text(revision="v3", local_files_only=True)
    with pytest.raises(OSError, match="no such branch"):
        text(revision="v3")
    assert text() == "third" and text(revision=first) == "first" and text() == "third"
    site.upload(MODEL, text="fourth")
    assert text(revision="main") == text(local_files_only=True) == "fourth"


def test_a_token_is_sent(site):
    site.upload(MODEL)
    site.conduct.token = "hf_secret"
    with pytest.raises(OSError, match="is gated"):
        pretrained()
    assert site.text_of(pretrained(token="hf_secret")) == "first"


def test_llama_cache_takes_the_downloads_and_hides_nothing(site, monkeypatch):
    site.upload(MODEL, *SHARDS)
    before = site.pull("a/b")
    monkeypatch.setenv("LLAMA_CACHE", str(moved := site.folder / "llama"))
    assert Path(site.pull("a/b:Q8_0")).is_relative_to(moved) and pretrained() == before
    assert [*site.rows()] == ["a/b:Q4_K_M", "a/b:Q8_0"]
    site.rm("a/b", "--all")
    assert not list(site.folder.rglob("*.gguf"))


@pytest.mark.parametrize("came", ["by us", "by the first release", "by hand"])
def test_another_repositorys_model_in_local_dir_is_not_loaded(came, site):
    site.upload(MODEL)
    (folder := site.folder / "d").mkdir()
    if came == "by hand":
        shutil.copy(site.files[MODEL], folder / MODEL)
    else:
        (pretrained if came == "by us" else lambda **at: hf_hub_download("a/b", MODEL, **at))(
            local_dir=folder
        )
    with pytest.raises(OSError, match="the hub answers 401 for no/such-repo"):
        pretrained(repo="no/such-repo", local_dir=folder)
    if came != "by the first release":  # which did not note the repository
        with pytest.raises(OSError, match="not in the cache"):
            pretrained(repo="no/such-repo", local_dir=folder, local_files_only=True)
    n_downloads = len(site.conduct.starts)
    assert pretrained(local_dir=folder) == str(folder / MODEL)
    assert len(site.conduct.starts) == n_downloads


def test_a_namesake_in_local_dir_is_neither_loaded_nor_lost(site):
    site.upload(MODEL)
    pretrained(local_dir=site.folder / "d")
    site.upload(MODEL, text="other")
    site.conduct.token = "hf_secret"
    with pytest.raises(OSError):
        pretrained(repo="c/d", local_dir=site.folder / "d")
    assert (
        site.text_of(pretrained(None, "c/d", local_dir=site.folder / "d", token="hf_secret"))
        == "other"
    )
    (own := site.folder / MODEL).write_text("my fine-tune")
    with pytest.raises(ValueError, match="would be lost"):
        pretrained(local_dir=site.folder, token="hf_secret")
    assert own.read_text() == "my fine-tune"


@pytest.mark.parametrize("noted", [True, False])
def test_offline_a_glob_finds_the_model_in_local_dir(noted, site, monkeypatch):
    site.upload(MODEL, *SHARDS)
    folder = site.folder / "d"
    paths = [pretrained(glob, local_dir=folder) for glob in ("*Q4_K_M*", "*Q8_0*")]
    if not noted:
        shutil.rmtree(folder / ".cache/llamahybrid")
    assert len(list(folder.rglob("*Q4_K_M*"))) > 1
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert [pretrained(glob, local_dir=folder) for glob in ("*Q4_K_M*", "*Q8_0*")] == paths


def test_a_header_is_not_read_by_way_of_the_whole_file(site):
    site.upload(MODEL)
    site.conduct.ignores_ranges = True
    with pytest.raises(OSError, match="does not send the part"):
        Repository("a/b").read(MODEL, 0, 100)


def test_the_table_of_quants_shows_names_as_text(site, monkeypatch, capsys):
    def compare(*arguments):
        arguments[-1]("planning [/bold]\x1b[2J")
        return [quants.Quant("[/bold]\x1b[2J", "", 1, placement="cpu", expert_type="MXFP4")]

    monkeypatch.setattr(quants.quants, "compare", compare)
    monkeypatch.setenv("FORCE_COLOR", "1")
    table = quants.table(quants.compared(None, None, None, None))
    assert r"[/bold]\x1b[2J" in table and "MXFP4" in table
    assert "\x1b[2J" not in table + capsys.readouterr().err


def test_a_socks_proxy_is_used(site):
    port, n_connections = int(site.environment["HF_ENDPOINT"].rpartition(":")[2]), []

    def relay(source, target):
        with contextlib.suppress(OSError):
            while part := source.recv(1 << 16):
                target.sendall(part)
            target.shutdown(socket.SHUT_WR)

    class Socks(socketserver.BaseRequestHandler):
        """It leads to the stand-in, whatever is asked for."""

        def handle(self):
            for answer in (b"\5\0", b"\5\0\0\1" + bytes(6)):
                self.request.recv(512)
                self.request.sendall(answer)
            n_connections.append(1)
            with socket.create_connection(("127.0.0.1", port)) as site_end:
                threading.Thread(target=relay, args=(self.request, site_end), daemon=True).start()
                relay(site_end, self.request)

    site.upload(MODEL)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Socks) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        through = {"ALL_PROXY": f"socks5://127.0.0.1:{proxy.server_address[1]}"}
        pull = run_command("pull", "a/b", env=site.environment | through)
        proxy.shutdown()
    assert pull.returncode == 0 and n_connections and site.kept() == [MODEL], pull.stderr


def test_additional_files_come_too_from_a_listing_of_several_pages(site):
    site.upload(*(f"{number}.txt" for number in range(PAGE)), MODEL, "lora.bin")
    assert Path(pretrained(additional_files=["lora*"])).with_name("lora.bin").exists()
    assert len(site.conduct.starts) == 2
