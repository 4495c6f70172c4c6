"""The token loop. Every call that generates is a request to this engine, and one step advances them all."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Protocol

from llamahybrid._engine.model_lock import ModelLock
from llamahybrid._engine.prompt_cache import PromptCache
from llamahybrid._engine.request import Request
from llamahybrid._engine.runner import ContextFullError, Runner
from llamahybrid._engine.scheduler import Scheduler
from llamahybrid._engine.sequence import Chunk, Outputs, TokenSequence, decode
from llamahybrid._native import devices, lib, llama
from llamahybrid._settings.load import LoadSettings

USUAL_PARALLEL = 16
# The tokens of prompts in one step, while others wait for their next token. A GPU needs more to be efficient.
PREFILL_PIECE, PREFILL_PIECE_ON_GPU = 128, 512
TURN_PER_PROMPT_TOKEN = 1 / 32

Batch = dict[Request, Chunk]
Drawn = dict[Request, list[int]]


class _AbandonedError(Exception):
    """Every request of the running batch has ended."""


class Drafter(Protocol):
    """Proposes tokens for speculative decoding."""

    def follow(self, sequence: TokenSequence) -> None: ...

    def start(self, request: Request, sequence: TokenSequence) -> None: ...

    def propose(self, requests: Sequence[Request], longest: int) -> list[list[int]]: ...

    def verified(self, seconds: float | None, miss_rate: float) -> None:
        """`seconds` are those of the whole step, or None if it did other work too."""

    def accepted(self, request: Request) -> None: ...


def prepare_context(params: Any, settings: LoadSettings, model: Any) -> None:
    """Sequences share the KV cache, but each has its own recurrent state or sliding window."""
    recurrent = llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model)
    is_free = not recurrent and (params.swa_full or not llama.llama_model_n_swa(model))
    asked = settings.n_parallel or (USUAL_PARALLEL if is_free else 1)
    batch_size = min(params.n_batch, params.n_ubatch)
    if params.embeddings:
        # With mean pooling, llama.cpp aborts unless the sequences divide a batch evenly.
        most = params.n_seq_max if is_free else min(asked, params.n_seq_max)
        params.n_seq_max = max(count for count in range(1, most + 1) if not batch_size % count)
    elif (n_sequences := min(asked, batch_size - 1)) > 1:
        params.n_seq_max, params.kv_unified = n_sequences, True


class Engine:
    """Hold its `lock` to use it. It has no thread: a caller that waits for tokens runs the steps."""

    def __init__(
        self,
        runner: Runner,
        cache: PromptCache,
        drafter: Drafter,
        *,
        n_parallel: int | None = None,
        on_gpu: bool = False,
    ) -> None:
        self.runner, self.prompt_cache, self._drafter = runner, cache, drafter
        self.n_parallel: int = min(n_parallel or USUAL_PARALLEL, llama.llama_n_seq_max(runner.ctx))
        self.scheduler = Scheduler(runner, cache, self.n_parallel)
        self.lock = ModelLock()
        self._piece = PREFILL_PIECE_ON_GPU if on_gpu else PREFILL_PIECE
        for sequence in self.scheduler.sequences:
            drafter.follow(sequence)

    def add(self, request: Request) -> None:
        self.runner.memory  # noqa: B018  (it raises for a model that cannot generate)
        self.scheduler.waiting.append(request)

    def cancel(self, request: Request) -> None:
        request.end()

    def wait(self, is_ready: Callable[[], object]) -> None:
        """Steps until then, or sleeps while another caller does."""
        self.lock.wait(is_ready, self.step)

    def start(self, request: Request, sequence: TokenSequence) -> None:
        with _failing(request):
            self._drafter.start(request, sequence)
            is_new = request.n_reused is None
            self.scheduler.start(request, sequence)
            if is_new and (client := request.client):
                client.started(sequence)
                request.report_progress(sequence.length)

    def step(self) -> Drawn:
        """Runs a token, with its draft, or a piece of the prompt, for each request that has room."""
        started = time.perf_counter()
        self.scheduler.drop_ended()
        for request, sequence in self.scheduler.admit():
            self.start(request, sequence)
        active = {each: bool(each.n_drawn) for each in self.scheduler.running if each.is_wanted}
        # Logits may be left: of a draft whose reader had paused, or of a prompt that `eval` has run.
        drawn = self._draw(list(active)) or self._advance(list(active))
        seconds = time.perf_counter() - started
        for request, was_decoding in active.items():
            if was_decoding:
                request.decode_seconds += seconds
            else:
                request.prefill_seconds += seconds
        callers = {
            each.is_patient or each for each in active if not each.has_ended
        }  # a batch is one
        self.runner.keep_to_one_thread(wanted=len(callers) > 1)
        return drawn

    def _advance(self, requests: list[Request]) -> Drawn:
        decoding: list[Request] = []
        prefilling: list[Request] = []
        for request in requests:
            if (sequence := request.sequence) and request.is_wanted:
                with _failing(request):
                    sequence.settle()
                    if sequence.length == request.length:  # it has lost its logits
                        sequence.rewind(request.length - 1)
                    is_decoding = request.n_drawn and sequence.length == request.length - 1
                    (decoding if is_decoding else prefilling).append(request)

        started = devices.now()
        tokens = self._decode_chunks(decoding)
        prompts = self._prefill_chunks(prefilling, tokens)
        drawn: Drawn = {}
        seconds = 0.0
        for batch in self._batches(tokens, prompts):
            self._run(batch)
            seconds += devices.now() - started
            drawn |= self._draw(list(batch))
            started = devices.now()
        if tokens:
            miss_rate = lib.lh_last_miss_rate(self.runner.pointer)
            self._drafter.verified(None if prompts else seconds, miss_rate)
        at_images = (each for each in prefilling if each not in prompts and _is_at_image(each))
        if reader := next(at_images, None):  # one a step, as others wait for it
            drawn |= self._read_image(reader, tokens)
        return drawn

    def _read_image(self, request: Request, decoding: Batch) -> Drawn:
        """With the text after it, as a sequence cannot rest at an image's end."""
        with _failing(request):
            try:
                while (sequence := request.sequence) and _is_at_image(request):
                    tile = request.tiles[start := sequence.length]
                    sequence.add_tile(tile, request.tokens[start : start + tile.n_positions])
                    request.turn -= tile.n_cells * TURN_PER_PROMPT_TOKEN
            except ContextFullError:
                if not (sequence and self.runner.make_room([sequence.id])):
                    raise
                return {}  # the next step tries again
            self._run(self._prefill_chunks([request], decoding, least=1))
        return self._draw([request])

    def _decode_chunks(self, requests: list[Request]) -> Batch:
        if not requests:
            return {}
        room = min(self.runner.n_ubatch, self.runner.most_outputs)
        if self.runner.has_expert_cache:  # a larger batch would count as a prefill
            room = min(room, lib.LH_OFFLOAD_BATCH - 1)
        drafts = self._drafter.propose(requests, max(0, room // len(requests) - 1))
        return {
            request: Chunk(request.sequence, [request.tokens[-1], *draft], "all", len(draft))
            for request, draft in zip(requests, drafts, strict=True)
            if request.sequence and request.is_wanted
        }

    def _prefill_chunks(self, requests: list[Request], decoding: Batch, least: int = 0) -> Batch:
        """The shortest prompts come first. A chunk ends before an image."""
        sequences = {request: request.sequence for request in requests if request.sequence}
        every_logit = any(
            request.reads_logits is not None or sequence.scores is not None
            for request, sequence in sequences.items()
        )
        room = self.runner.most_outputs if every_logit else self.runner.n_batch
        room -= sum(len(chunk.tokens) for chunk in decoding.values())
        if not all(request.is_patient for request in decoding):
            room = min(room, self._piece)
        room = max(room, least)
        chunks: Batch = {}
        for request in sorted(sequences, key=lambda each: each.length - sequences[each].length):
            start = (sequence := sequences[request]).length
            text_end = min((at for at in request.tiles if at >= start), default=request.length)
            if (end := min(text_end, start + room, sequence.next_checkpoint())) > start:
                tokens = request.tokens[start:end].tolist()
                chunks[request] = Chunk(sequence, tokens, _outputs(request, start, end))
                room -= end - start
        return chunks

    def _batches(self, decoding: Batch, prefilling: Batch) -> list[Batch]:
        """llama.cpp splits unequal chunks of separate states, which would spoil a draft's rollback."""
        chunks = dict(sorted((decoding | prefilling).items(), key=lambda item: item[1].sequence.id))
        if self.runner.shares_cells and not self.runner.is_recurrent:
            return [chunks] * bool(chunks)
        groups: dict[tuple[bool, int], Batch] = collections.defaultdict(dict)
        for request, chunk in chunks.items():
            groups[request in prefilling, len(chunk.tokens)][request] = chunk
        return [groups[key] for key in sorted(groups)]

    def _run(self, batch: Batch) -> None:
        # A callback, or an earlier batch's need of room, may have taken a sequence away.
        batch = {each: chunk for each, chunk in batch.items() if each.sequence is chunk.sequence}

        reported, caller = dict.fromkeys(batch, 0), threading.get_ident()

        def check() -> None:
            for request, chunk in batch.items():
                n_done = int(len(chunk.tokens) * self.runner.share_done)
                # On the runner's own thread, a callback that asked for the lock would never get it.
                if (
                    n_done >= reported[request] + self.runner.n_ubatch
                    and threading.get_ident() == caller
                ):
                    reported[request] = n_done
                    with _failing(request):
                        request.report_progress(chunk.sequence.length + n_done)
            if all(request.has_ended for request in batch):
                raise _AbandonedError

        try:
            if batch:
                decode(list(batch.values()), check)
                llama.llama_synchronize(self.runner.ctx)
        except _AbandonedError:
            return
        except Exception as error:
            if not (isinstance(error, ContextFullError) and self.scheduler.relieve()):
                for request in batch:
                    request.end(error)
            return
        for request, (sequence, tokens, _, n_drafted) in batch.items():
            with _failing(request):
                if request.reads_logits is not None and (client := request.client):
                    start = sequence.length - len(tokens) + n_drafted
                    client.read(sequence, range(max(start, request.reads_logits), sequence.length))
                    request.reads_logits = max(request.reads_logits, sequence.length)
                if not request.n_drawn or sequence.length < request.length:
                    request.turn -= len(tokens) * TURN_PER_PROMPT_TOKEN
                    sequence.prefilled()
                    request.report_progress(sequence.length)

    def _draw(self, requests: list[Request]) -> Drawn:
        drawn: Drawn = {}
        for request in requests:
            with _failing(request):
                if tokens := self._draw_for(request):
                    drawn[request] = tokens
        return drawn

    def _draw_for(self, request: Request) -> list[int]:
        """Every token is drawn from the model's own logits, as it would be without a drafter.

        A draft only saves the decode for as long as it agrees. For a greedy draft this is
        Leviathan's rule: q is 1 at the drafted token, so it is accepted with probability p, and
        any other token comes with its probability in the residual.
        """
        tokens: list[int] = []
        while request.is_wanted and (sequence := request.sequence) and (client := request.client):
            if sequence.length == request.length - 1 and sequence.accept(request.tokens[-1]):
                self._drafter.accepted(request)
            if sequence.length != request.length or not sequence.has_logits():
                break
            self.scheduler.latest = sequence
            request.append(token := client.draw(sequence))
            tokens.append(token)
            if not (client.add(token, sequence) and request.n_left):
                self._finish(request, sequence)
        return tokens

    def _finish(self, request: Request, sequence: TokenSequence) -> None:
        sequence.replied(request.tokens, request.n_prompt if request.is_chat else 0)
        request.end()
        self.scheduler.release(request)

    def empty_context(self, *, but: Collection[TokenSequence] = ()) -> None:
        """For work that takes all of llama.cpp's memory. Running requests go on afterwards."""
        self.scheduler.vacate([each for each in self.scheduler.sequences if each not in but])
        self.scheduler.free_idle(but=[each.id for each in but])

    def forget_prompts(self) -> None:
        for sequence in self.scheduler.idle():
            sequence.rewind(0)
        self.prompt_cache.clear()

    def flush(self) -> None:
        """Writes to disk what the prompt cache has not written yet."""
        for sequence in self.scheduler.sequences if self.prompt_cache.is_on_disk else ():
            sequence.store(waits_for_disk=True)


def _is_at_image(request: Request) -> bool:
    return bool(request.is_wanted and request.sequence and request.sequence.length in request.tiles)


def _outputs(request: Request, start: int, end: int) -> Outputs:
    # To the expert cache a batch with few logits is a prompt, which a rolled back draft is not.
    is_replay = request.n_drawn and request.length - start < lib.LH_OFFLOAD_BATCH
    if is_replay or (request.reads_logits is not None and end > request.reads_logits):
        return "all"
    return "last" if end == request.length else "none"


@contextlib.contextmanager
def _failing(request: Request) -> Iterator[None]:
    """A fault in one request's work ends that request alone, and is raised for its own caller."""
    try:
        yield
    except Exception as error:
        request.end(error)
    except BaseException:
        request.end(RuntimeError("the call was interrupted while its token was being drawn"))
        raise
