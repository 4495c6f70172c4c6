"""llama-cpp-python's token-level API and its state, under the names that programs read and write."""

from __future__ import annotations

import collections
import random
from collections.abc import Generator, Mapping, Sequence
from typing import Any

from llamahybrid._compat import saved_states
from llamahybrid._compat.handlers import Handlers
from llamahybrid._compat.options import Draft, LogitsProcessors, StoppingCriteria
from llamahybrid._compat.state_origin import is_known_to_match
from llamahybrid._drafting.drafters import Drafters
from llamahybrid._engine import generation
from llamahybrid._engine.embeddings import Embedder, normalized
from llamahybrid._engine.model_lock import ModelLock
from llamahybrid._engine.sampler import Sampler
from llamahybrid._engine.sequence import Floats, Tokens, TokenSequence
from llamahybrid._llama_cpp.llama import Llama as Stock
from llamahybrid._llama_cpp.llama_grammar import LlamaGrammar
from llamahybrid._native import llama
from llamahybrid._settings.draft_config import AUTO
from llamahybrid._settings.sampling import SamplingParams

RANDOM_SEED, NO_POOLING = llama.LLAMA_DEFAULT_SEED, llama.LLAMA_POOLING_TYPE_NONE


class LowLevel(Stock):  # type: ignore[misc]
    _model: Any
    _lock: ModelLock
    _sequence: TokenSequence
    _drafters: Drafters
    _handlers: Handlers
    _origin: dict[str, Any]

    @property
    def n_tokens(self) -> int:
        return self._sequence.length

    @n_tokens.setter
    def n_tokens(self, length: int) -> None:
        self._sequence.set_length(length)

    @property
    def input_ids(self) -> Tokens:
        return self._sequence.tokens

    @input_ids.setter
    def input_ids(self, tokens: Tokens) -> None:
        self._sequence.tokens[: len(tokens)] = tokens

    @property
    def scores(self) -> Floats:
        if not self._logits_all:
            return self._unused_scores
        with self._lock.hold():
            return self._sequence.keep_scores()

    @scores.setter
    def scores(self, scores: Floats) -> None:
        self._unused_scores = scores

    @property
    def eval_logits(self) -> collections.deque[list[float]]:
        if self._logits_all or not self.n_tokens:
            return collections.deque(super().eval_logits)
        with self._lock.hold():
            self._sequence.prefill(self._input_ids.copy())
            return collections.deque([self._sequence.logits().tolist()], maxlen=1)

    def set_seed(self, seed: int | None) -> None:
        """None or -1 gives different text every time."""
        self._seed = RANDOM_SEED if seed is None else int(seed) % 2**32

    def reset(self) -> None:
        """Forgets the tokens so far."""
        with self._lock.hold():
            self._sequence.set_length(0)
            if self._ctx.memory:
                self._sequence.rewind(0)

    def save_state(self) -> Any:
        with self._lock.hold():
            state = saved_states.save(self._sequence, self._seed)
            state.drafters, state.origin = self._drafters.save(), dict(self._origin)
            return state

    def load_state(self, state: Any) -> None:
        """Raises ValueError if other weights or settings made the state."""
        with self._lock.hold():
            # An image has no tokens by which a state could be tried, or made again.
            may_hold_images = hasattr(self.chat_handler, "clip_model_path")
            if self._is_own(state, trust_unnamed=may_hold_images):
                saved_states.load(self._sequence, state)
                self._drafters.load(getattr(state, "drafters", {}))
            else:  # which is slower, and right whichever model saved it
                self.reset()
                self._sequence.extend(state.input_ids[: state.n_tokens], "last")
            self.set_seed(state.seed)

    def _is_own(self, state: Any, *, trust_unnamed: bool = False) -> bool:
        """Raises for a state that cannot be used. False for one of unknown origin that may be wrong."""
        is_named = is_known_to_match(getattr(state, "origin", {}), self._origin)
        if state.n_tokens > self.n_ctx():
            raise ValueError(f"the state has {state.n_tokens} tokens, and n_ctx is {self.n_ctx()}")
        return is_named or trust_unnamed or saved_states.agrees_with_model(self._sequence, state)

    def eval(self, tokens: Sequence[int]) -> None:
        """Runs the tokens after those so far."""
        with self._lock.hold():
            self._sequence.extend(tokens, "all" if self._logits_all else "last")

    def embed(
        self,
        input: str | list[str],
        normalize: bool = False,
        truncate: bool = False,
        return_count: bool = False,
    ) -> Any:
        """The embedding of a text, or a list of those of several. It needs `embedding=True`.

        A text that is longer than the context raises ValueError, unless `truncate` allows a cut.
        """
        with self._lock.hold():
            if not self.context_params.embeddings:
                raise RuntimeError("the model must be created with embedding=True to embed")
            embedder = Embedder(self._sequence)
            named = (
                {"input": input}
                if isinstance(input, str)
                else {f"input[{number}]": text for number, text in enumerate(input)}
            )
            texts = [
                self._tokens_to_embed(name, text, embedder.longest_text, truncate)
                for name, text in named.items()
            ]
            vectors = embedder.embed(texts)
        if normalize and not embedder.gives_scores:
            vectors = list(map(normalized, vectors))
        result = vectors[0].tolist() if isinstance(input, str) else [v.tolist() for v in vectors]
        return (result, sum(map(len, texts))) if return_count else result

    def _tokens_to_embed(self, name: str, text: str, longest: int, truncate: bool) -> list[int]:
        if not isinstance(text, str):
            raise TypeError(f"{name} must be a string, not {type(text).__name__}")
        if not (tokens := self.tokenize(text.encode())):
            raise ValueError(f"{name} is empty, so it has no embedding")
        if len(tokens) > longest and not truncate:
            raise ValueError(
                f"{name} has {len(tokens)} tokens, and the context holds {longest}: "
                "raise n_ctx, split the text, or call embed with truncate=True"
            )
        return list(self._sequence.checked(tokens[:longest]).tolist())

    def sample(
        self,
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        temp: float = 0.8,
        repeat_penalty: float = 1.0,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_eta: float = 0.1,
        mirostat_tau: float = 5.0,
        penalize_nl: bool = True,
        logits_processor: LogitsProcessors | None = None,
        grammar: LlamaGrammar | None = None,
        idx: int | None = None,
    ) -> int:
        """Draws the token that follows position `idx`; by default, the last that `eval` ran."""
        params = self._sampling({**locals(), "temperature": temp}, self._next_seed(None))
        with self._lock.hold():
            if not self.n_tokens:
                raise ValueError("there is nothing to sample after: call eval first")
            if idx in (None, self.n_tokens - 1):
                self._sequence.prefill(self._input_ids.copy())
            return Sampler(self._model, params).draw(self._sequence, idx)

    def generate(
        self,
        tokens: Sequence[int],
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        temp: float = 0.8,
        repeat_penalty: float = 1.0,
        reset: bool = True,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        penalize_nl: bool = True,
        logits_processor: LogitsProcessors | None = None,
        stopping_criteria: StoppingCriteria | None = None,
        grammar: LlamaGrammar | None = None,
        *,
        draft: Draft = AUTO,
    ) -> Generator[int, Sequence[int] | None, None]:
        """Yields the tokens after these, until the context is full. Tokens sent to it are added.

        Without `reset`, `tokens` follow those that the model already holds.
        """
        params = self._sampling({**locals(), "temperature": temp}, self._next_seed(None))

        def steps() -> Generator[int, Sequence[int] | None, None]:
            if not (prompt := [*([] if reset else self._input_ids.tolist()), *tokens]):
                raise ValueError("generate needs at least one token")
            room = max(1, self.n_ctx() - len(prompt) + 1)
            sampler, speculation = Sampler(self._model, params), self._speculate(draft, room)
            drawn = generation.generate(
                self._sequence, prompt, sampler, speculation, max_tokens=room
            )
            sent = None
            while (token := _send(drawn, sent)) is not None:
                if generation.should_stop(stopping_criteria, self._sequence):
                    return
                sent = yield token

        with self._lock.hold():
            return self._lock.stream(steps())

    def _next_seed(self, seed: int | None) -> int:
        if seed is None and self._seed != RANDOM_SEED:
            self._seed = random.Random(self._seed).randint(0, 2**32)
        return self._seed if seed is None else int(seed)

    def _sampling(self, arguments: Mapping[str, Any], seed: int) -> SamplingParams:
        pooled = self.context_params.embeddings and self.pooling_type() != NO_POOLING
        if pooled and self._ctx.memory:
            raise ValueError(
                "this model was loaded for pooled embeddings, so it cannot generate: "
                "load it without embedding=True, or with pooling_type=0"
            )
        last_n = self.last_n_tokens_size if self.last_n_tokens_size >= 0 else self.n_ctx()
        return SamplingParams.among({**arguments, "seed": seed, "last_n": last_n})

    def _speculate(self, draft: Draft, max_tokens: int) -> generation.Speculation:
        draft = self._handlers.draft if draft == AUTO else draft
        return self._drafters.for_call(draft, self.draft_model, max_tokens)


def _send(
    tokens: Generator[int, Sequence[int] | None, None], sent: Sequence[int] | None
) -> int | None:
    try:
        return tokens.send(sent)
    except StopIteration:
        return None
