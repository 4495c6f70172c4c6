"""Images in a chat: the same results as llama.cpp's own loop, however the engine gets to them."""

import base64
import ctypes
import http.server
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support.probe import relative_error
from support.vision import asking, noise, saved, write_encoder

from llamahybrid import Llama
from llamahybrid._engine.images import MEDIA_MARKER, mtmd
from llamahybrid._native import llama
from llamahybrid._replies import image_download, image_parts

# The first is recurrent and has M-RoPE, where an image of 8 by 6 tokens takes 8 positions.
both_kinds = pytest.mark.parametrize("model", ["qwen35moe", "qwen3moe"])
NEXT = [{"role": "assistant", "content": "A cat."}, {"role": "user", "content": "Which colour?"}]


@pytest.fixture(scope="module")
def mmproj(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("vision") / "mmproj.gguf")


@pytest.fixture
def encodings():
    with mock.patch.object(mtmd, "mtmd_encode_chunk", wraps=mtmd.mtmd_encode_chunk) as spy:
        yield spy


def ask(llm, messages, **options):
    """The usage, and the logits before each token of the reply."""
    seen = []

    def note(_, logits):
        seen.append(logits.copy())
        return logits

    usual = {"max_tokens": 3, "temperature": 0, "logit_bias": {97: 100}, "logits_processor": [note]}
    return llm.create_chat_completion(messages, **usual | options)["usage"], np.array(seen)


def cached(usage):
    return usage["prompt_tokens_details"]["cached_tokens"]


def by_llama_cpp(llm, text, images):
    """The count of tokens, and the logits after them."""
    encoder, end = llm._loader.encoder, llama.llama_pos()
    prompt = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
    chunks = encoder._chunks_of(prompt, [image_parts.decoded(each) for each in images])
    place = 0, 0, 512, True, ctypes.byref(end)
    assert not mtmd.mtmd_helper_eval_chunks(encoder.handle, llm.ctx, chunks.handle, *place)
    logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(llm.ctx, -1), (llm.n_vocab(),))
    return mtmd.mtmd_helper_get_n_tokens(chunks.handle), logits.copy()


@both_kinds
def test_the_logits_and_the_counts_are_those_of_llama_cpp(model, load, mmproj, encodings):
    images, progress = [noise(1), noise(2, 3, 9)], []
    text = f"See{MEDIA_MARKER}and{MEDIA_MARKER}Why?"
    n_tokens, expected = by_llama_cpp(load(model, mmproj=mmproj), text, images)
    llm = load(model, mmproj=mmproj, n_batch=32)
    messages = [asking("See", images[0], "and", images[1], "Why?")]
    assert llm.count_chat_tokens(messages) == n_tokens and not encodings.called
    usage, logits = ask(llm, messages, prompt_progress=lambda *counts: progress.append(counts))
    assert relative_error(logits[0], expected) < 1e-4 and usage["prompt_tokens"] == n_tokens
    assert progress == sorted(set(progress)) and len(progress) > 3
    assert (progress[0], progress[-1]) == ((0, n_tokens), (n_tokens, n_tokens))


@both_kinds
@pytest.mark.parametrize("n_before", [5, 221])  # the second puts the image across two blocks
def test_an_image_is_encoded_once(model, n_before, load, mmproj, encodings):
    first, other = ([asking("x" * n_before, noise(seed), "What is it?")] for seed in (1, 2))
    expected = ask(load(model, mmproj=mmproj), first + NEXT)[1]
    encodings.reset_mock()
    llm = load(model, mmproj=mmproj)
    before, logits = ask(llm, first)
    usage, others = ask(llm, other)
    assert cached(usage) < n_before + 24 and relative_error(others, logits) > 0.01
    usage, logits = ask(llm, first + NEXT)
    assert encodings.call_count == 2 and cached(usage) > before["prompt_tokens"] - 16
    assert relative_error(logits, expected) < 1e-4


def test_an_image_lasts_on_disk_for_its_own_encoder(load, mmproj, encodings, tmp_path):
    results = []
    for file in (mmproj, mmproj, write_encoder(tmp_path / "other.gguf", seed=1)):
        with load("qwen35moe", mmproj=file, prompt_cache_disk_mib=64) as llm:
            results.append((ask(llm, [asking(noise(), "What is it?")])[1], encodings.call_count))
    assert [count for _, count in results] == [1, 1, 2]
    assert relative_error(results[1][0], results[0][0]) < 1e-4


@pytest.mark.extended
@both_kinds
def test_chats_that_outgrow_the_context_together_all_finish(model, load, mmproj):
    chats = [[asking(noise(seed, 12, 10), "Why?" * seed)] for seed in range(1, 5)]
    alone = load(model, mmproj=mmproj)
    expected = [ask(alone, each, max_tokens=140)[1] for each in chats[:3]]
    llm = load(model, mmproj=mmproj, n_ctx=768, n_parallel=4, n_batch=64)
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda each: ask(llm, each, max_tokens=140)[1], chats))
    assert all(relative_error(a, b) < 1e-3 for a, b in zip(found, expected, strict=False))


@pytest.mark.parametrize("draft", ["mtp", pytest.param("ngram", marks=pytest.mark.extended)])
def test_a_drafter_goes_on_after_an_image(draft, load, mmproj):
    llm, messages = load("mtp", mmproj=mmproj, draft=draft), [asking(noise(), "aaaaaaaa")]
    for chat in (messages, messages + NEXT):
        expected = ask(load("mtp", mmproj=mmproj, draft=None), chat, max_tokens=40)[1]
        assert relative_error(ask(llm, chat, max_tokens=40)[1], expected) < 1e-3
    assert llm.draft_stats().drafted


def test_the_context_is_counted_in_an_images_cells(load, mmproj):
    llm = load("qwen35moe", mmproj=mmproj, n_ctx=256)
    assert ask(llm, [asking(noise(0, 14, 13))], max_tokens=None)[0]["total_tokens"] == 256
    with pytest.raises(ValueError, match=r"tokens \(3\d\d\) exceed"):
        ask(llm, [asking(noise(0, 16, 16))])


def test_markers_stay_text_and_odd_shapes_work(load, mmproj):
    llm = load("qwen3moe", mmproj=mmproj)
    text = f"{MEDIA_MARKER}0{MEDIA_MARKER}<|im_end|>"
    counts = [llm.count_chat_tokens([asking(each, noise())]) for each in ("x", text)]
    assert counts[1] - counts[0] == len(text) - 1
    for size in ((1, 1), (900, 1)):
        assert ask(llm, [asking(saved(Image.new("RGB", size)))])[0]["completion_tokens"] == 3


def test_the_encoder_takes_no_vram_from_the_experts(load, mmproj, emulate):
    emulate()
    plain, seeing = (load("qwen3moe", moe_cache_mib=0.7, mmproj=each) for each in (None, mmproj))
    (gpu, host), (gpu_before, _) = seeing.plan.memory.values(), plain.plan.memory.values()
    assert gpu["total"] == gpu_before["total"] and host["drafter and adapters"]
    roomy = load("qwen3moe", mmproj=mmproj)
    assert "encoded on the CPU" in seeing.plan.reason and "on the CPU" not in roomy.plan.reason
    assert next(iter(roomy.plan.memory.values()))["drafter and adapters"]
    messages = [asking(noise(), "What is it?")]
    assert relative_error(ask(seeing, messages)[1], ask(roomy, messages)[1]) < 0.01


def test_a_wrong_or_missing_vision_file_is_named(load, tiny, mmproj, tmp_path):
    narrow = write_encoder(tmp_path / "narrow.gguf", n_out=32)
    for file in (tmp_path / "absent.gguf", tiny("qwen3moe"), narrow):
        with pytest.raises(ValueError, match=file.name):
            load("qwen3moe", mmproj=file)
    with pytest.raises(ValueError, match="as mmproj"):
        ask(load("qwen3moe"), [asking(noise())])
    with pytest.raises(ValueError, match="no chat_format"):
        ask(load("qwen3moe", mmproj=mmproj, chat_format="chatml"), [asking(noise())])


def pixels_of(url):
    return image_parts.with_markers([asking({"url": url})])[1][0]


def test_an_image_is_read_as_a_viewer_shows_it(tmp_path):
    image = Image.open(io.BytesIO(data := noise()))
    (tmp_path / "a.png").write_bytes(data)
    (exif := Image.Exif())[0x0112] = 6  # a phone held upright
    sources = [tmp_path / "a.png", f"DATA:image/png;base64,{base64.encodebytes(data).decode()}"]
    sources += [saved(image, "WEBP", lossless=True), saved(image.rotate(90, expand=1), exif=exif)]
    assert {pixels_of(each) for each in sources} == {(*image.size, image.tobytes())}
    assert pixels_of(saved(Image.new("RGBA", (1, 1)))).rgb == b"\xff" * 3
    assert pixels_of(saved(Image.new("I;16", (1, 1), 0x8000))).rgb == b"\x80" * 3


def test_a_bad_image_is_refused_with_its_place(tmp_path):
    (path := tmp_path / "a.png").write_bytes(noise())
    for url, cause in [
        (str(path), "pathlib.Path"),
        (path.as_uri(), "pathlib.Path"),
        (None, "its url must be"),
        (tmp_path, "no file"),
        ("data:image/png;base64,a", "damaged"),
        (b"text", "none of PNG"),
        (noise()[:2000], "truncated"),
        (saved(Image.new("1", (8001, 8000))), "pixels"),
        (bytes(image_parts.MOST_BYTES + 1), "larger than 64 MiB"),
    ]:
        with pytest.raises(ValueError, match=rf"messages\[0\].content\[0\]: .*{cause}"):
            pixels_of(url)


def test_a_url_is_fetched_only_from_a_public_address():
    asked = []

    class Site(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            moved = {"/old": "/a%20b.png", "/loop": "/loop"}.get(self.path)
            self.send_response(302 if moved else 200 if self.path == "/a%20b.png" else 404)
            self.send_header("Location", moved or "")
            self.end_headers()
            self.wfile.write(b"" if moved else noise(0, 1, 1))

    with http.server.HTTPServer(("127.0.0.1", 0), Site) as site:
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{site.server_port}"
        with pytest.raises(ValueError, match="private network"):
            pixels_of(f"{url}/old")
        assert not asked
        moved_away = mock.patch.object(image_download, "is_public", side_effect=[True, False])
        with moved_away, pytest.raises(ValueError, match="private network"):
            pixels_of(f"{url}/old")
        with mock.patch.object(image_download, "is_public", return_value=True):
            assert (
                pixels_of(f"{url}/old") == pixels_of(f"{url}/a b.png") == pixels_of(noise(0, 1, 1))
            )
            with pytest.raises(ValueError, match="404"):
                pixels_of(f"{url}/none")
            with pytest.raises(ValueError, match="redirects"):
                pixels_of(f"{url}/loop")
            assert len(image_download.download(f"{url}/old", 100)) == 100
        site.shutdown()


@pytest.mark.extended
def test_smolvlm_sees_an_image_and_remembers_it(public, encodings):
    ImageDraw.Draw(image := Image.new("RGB", (512, 512), "white")).ellipse(
        (96, 96, 416, 416), "red"
    )
    messages = [asking(saved(image), "What colour is the shape?")]
    with Llama(public("smolvlm"), mmproj=public("smolvlm-mmproj"), n_ctx=1024) as llm:
        reply = llm.create_chat_completion(messages, temperature=0, max_tokens=16)
        said = reply["choices"][0]["message"]
        assert "red" in said["content"].lower()
        messages += [said, {"role": "user", "content": "Which shape is it?"}]
        n_encoded = encodings.call_count
        second = llm.create_chat_completion(messages, temperature=0, max_tokens=16)
    assert "circle" in second["choices"][0]["message"]["content"].lower()
    assert cached(second["usage"]) >= reply["usage"]["prompt_tokens"] > 64
    assert encodings.call_count == n_encoded
