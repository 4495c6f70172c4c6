"""The public class. It checks a call's arguments, makes a request to its engine, and shapes the reply."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import inspect
import random
import sys
import warnings
import weakref
from collections.abc import (
    AsyncGenerator,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, cast, overload

from typing_extensions import Self, Unpack

from llamahybrid._compat import advice, aliases, chats
from llamahybrid._compat.disk_cache import LlamaDiskCache
from llamahybrid._compat.handlers import OUR_OPTIONS, Handlers
from llamahybrid._compat.low_level import LowLevel
from llamahybrid._compat.options import (
    ChatOptions,
    CompletionOptions,
    Draft,
    Json,
    LogitsProcessors,
    PromptProgress,
    RetiredOptions,
    StoppingCriteria,
    Tool,
)
from llamahybrid._compat.saved_states import CachedStates, SavedStates
from llamahybrid._concurrent import CallThread, calls_in_batch, warn_of_loop
from llamahybrid._drafting.speculation import DraftStats
from llamahybrid._engine import embeddings, expert_cache, ranking
from llamahybrid._engine.expert_cache import CacheStats
from llamahybrid._engine.own_sequence import OwnSequence
from llamahybrid._engine.runner import Floats, Tokens
from llamahybrid._engine.sampler import Sampler
from llamahybrid._formats.escaping import printable
from llamahybrid._formats.files import StrPath
from llamahybrid._llama_cpp import llama_cache
from llamahybrid._llama_cpp.llama import Llama as Stock
from llamahybrid._llama_cpp.llama import LlamaState
from llamahybrid._llama_cpp.llama_chat_format import LlamaChatCompletionHandler
from llamahybrid._llama_cpp.llama_grammar import LlamaGrammar
from llamahybrid._llama_cpp.llama_speculative import LlamaDraftModel
from llamahybrid._llama_cpp.llama_tokenizer import BaseLlamaTokenizer, LlamaTokenizer
from llamahybrid._llama_cpp.llama_types import CreateChatCompletionResponse as ChatReply
from llamahybrid._llama_cpp.llama_types import CreateChatCompletionStreamResponse as ChatChunk
from llamahybrid._llama_cpp.llama_types import CreateCompletionResponse as Text
from llamahybrid._llama_cpp.llama_types import RerankResponse
from llamahybrid._loading import Loader, at_exit
from llamahybrid._native import issue_warnings, lib, llama, set_verbose, with_native_errors
from llamahybrid._native.model import CLOSED, Model
from llamahybrid._planning.plan import Plan, load_request
from llamahybrid._replies.chat import Chat, count_tokens
from llamahybrid._replies.completion import Completion, prompt_tokens
from llamahybrid._replies.handler_request import as_text, for_handler, tokenize_around_breaks
from llamahybrid._replies.reply import Reply, run_together
from llamahybrid._replies.request import LoadedModel, ReplyRequest
from llamahybrid._replies.templates import Template
from llamahybrid._settings import sampling
from llamahybrid._settings.draft_config import AUTO
from llamahybrid._settings.limits import check_number, checked_mapping, checked_path
from llamahybrid._settings.load import SETTINGS, LoadSettings
from llamahybrid._settings.sampling import SamplingParams
from llamahybrid._store import hub

LEFT_TO_STOCK = "no_perf last_n_tokens_size lora_base chat_format chat_handler tokenizer spm_infill"

Stock._Llama__backend_initialized = True  # _native has; the stock way silences stderr


class _Closed:
    """Takes the place of the native objects, so that no inherited method reaches freed memory."""

    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError(CLOSED)


class Llama(Stock):  # type: ignore[misc]
    """llama-cpp-python's `Llama`, with the hybrid expert cache and speculative decoding."""

    plan: Plan
    _model: Any

    def __init__(
        self,
        model_path: StrPath,
        *,
        n_gpu_layers: int | None = None,
        n_cpu_moe: int | None = None,
        moe_cache_mib: float | None = None,
        moe_cache_hybrid: bool | None = None,
        moe_cache_cpu_share: float | None = None,
        moe_cache_upload_mib: float | None = None,
        moe_cache_profile: StrPath | Literal[False] | None = None,
        moe_ram_mib: float | None = None,
        moe_pinned_mib: float | None = None,
        n_ctx: int | None = None,
        n_batch: int | None = None,
        n_ubatch: int | None = None,
        n_parallel: int | None = None,
        prompt_cache_mib: float | None = None,
        prompt_cache_disk_mib: float | None = None,
        n_threads: int | None = None,
        n_threads_batch: int | None = None,
        flash_attn: bool | None = None,
        op_offload: bool | None = None,
        use_mmap: bool | None = None,
        rpc_servers: str | None = None,
        type_k: int | str | None = None,
        type_v: int | str | None = None,
        offload_kqv: bool = True,
        swa_full: bool | None = None,
        tensor_split: Sequence[float] | None = None,
        lora_path: StrPath | None = None,
        lora_scale: float = 1.0,
        split_mode: int = 1,
        main_gpu: int = 0,
        use_mlock: bool = False,
        numa: bool | int = False,
        vocab_only: bool = False,
        embedding: bool = False,
        pooling_type: int = -1,
        attention_type: int = -1,
        kv_overrides: Mapping[str, bool | int | float | str] | None = None,
        rope_scaling_type: int | None = -1,
        rope_freq_base: float = 0.0,
        rope_freq_scale: float = 0.0,
        yarn_ext_factor: float = -1.0,
        yarn_attn_factor: float = 1.0,
        yarn_beta_fast: float = 32.0,
        yarn_beta_slow: float = 1.0,
        yarn_orig_ctx: int = 0,
        mmproj: StrPath | None = None,
        load_progress: Callable[[float], object] | None = None,
        draft: Draft = AUTO,
        draft_model: LlamaDraftModel | None = None,
        seed: int | None = None,
        logits_all: bool = False,
        last_n_tokens_size: int = 64,
        chat_format: str | None = None,
        chat_handler: LlamaChatCompletionHandler | None = None,
        chat_template_kwargs: Json | None = None,
        tokenizer: BaseLlamaTokenizer | None = None,
        spm_infill: bool = False,
        lora_base: str | None = None,
        no_perf: bool = False,
        verbose: bool | None = None,
        **kwargs: Unpack[RetiredOptions],
    ) -> None:
        """Loads a GGUF. A size or a placement that is None is planned; `plan` says how.

        A wrong argument, or a file that cannot be loaded, raises ValueError or TypeError with the cause.

        Args:
            model_path: the GGUF, or the first of its shards
            n_gpu_layers: how many layers run on the GPU; with -1, the planner still places their experts
            n_cpu_moe: keep the experts of the first N layers in RAM; with an expert cache, the default is all layers
            moe_cache_mib: MiB of VRAM for the expert cache, summed over all GPUs; 0 turns the cache off
            moe_cache_hybrid: use the hybrid cache instead of llama.cpp's own, which uploads every miss
            moe_cache_cpu_share: use llama.cpp's own cache, and compute this share of its misses on the CPU
            moe_cache_upload_mib: the upload budget in MiB a token: 16, or less if PCIe is slow; 0 freezes the cache and
                its profile
            moe_cache_profile: the profile that the cache starts from and saves to: a name, a path, or False
            moe_ram_mib: MiB of RAM for experts, of which the rest are read from disk on demand; 0 leaves that to the
                page cache
            moe_pinned_mib: the most MiB of pinned RAM for experts; layers that do not fit in it stay mapped from the
                file
            n_ctx: the context size in tokens; 0 takes the model's training size
            n_batch: the most tokens that are submitted in one batch
            n_ubatch: the most tokens of a batch that are computed at once
            n_parallel: how many calls decode together: 16, or 1 where each would take memory of its own
            prompt_cache_mib: MiB of RAM for the prompt cache; 0 keeps only what is in the context
            prompt_cache_disk_mib: keep the prompt cache on disk too, within so many MiB, so that it lasts across
                restarts
            n_threads: CPU threads for decoding
            n_threads_batch: CPU threads for prefill
            flash_attn: use flash attention
            op_offload: during prefill, upload missed experts to the GPU; with very slow PCIe, turning this off can be
                faster
            use_mmap: memory-map the file; otherwise the weights are read into RAM, which is pinned if possible
            rpc_servers: use the GPUs of these ggml RPC servers
            type_k: the data type of the KV cache's keys: a name such as `q8_0`, or ggml's number for it
            type_v: the data type of the KV cache's values
            offload_kqv: keep the KV cache on the GPU
            swa_full: keep the whole KV cache in sliding-window layers
            tensor_split: each GPU's share of the layers
            lora_path: the GGUF of a LoRA adapter
            lora_scale: the strength of that adapter
            split_mode: how to split the model over several GPUs; 1 splits it by layer
            main_gpu: the GPU to use when the model is not split
            use_mlock: lock the weights in RAM
            numa: ggml's NUMA strategy
            vocab_only: load only the tokenizer
            embedding: load the model for embeddings
            pooling_type: how the tokens' embeddings are pooled into one vector
            attention_type: 0 is causal attention, and 1 is non-causal
            kv_overrides: values that replace the GGUF's metadata
            rope_scaling_type: RoPE's scaling method
            rope_freq_base: RoPE's base frequency; 0 is the model's own
            rope_freq_scale: RoPE's scale; 0 is the model's own
            yarn_ext_factor: YaRN's share of extrapolation
            yarn_attn_factor: YaRN's scale for attention
            yarn_beta_fast: where YaRN's ramp starts
            yarn_beta_slow: where YaRN's ramp ends
            yarn_orig_ctx: the model's context size before YaRN's scaling
            draft: the drafter for speculative decoding, or a `DraftConfig`
            mmproj: the model's vision file, for `image_url` parts in messages
            load_progress: is called with the share of the weights that has been loaded, from 0 to 1
            draft_model: a llama-cpp-python drafter
            seed: with which the same series of calls gives the same replies
            logits_all: keep the logits of every position in `scores`
            last_n_tokens_size: how many recent tokens the repetition penalties look at; -1 means all
            chat_format: the name of a llama-cpp-python format, in place of the model's own template
            chat_handler: a llama-cpp-python handler, in place of that template
            chat_template_kwargs: variables for the template in every call, such as `enable_thinking`
            tokenizer: a llama-cpp-python tokenizer, in place of the model's own
            spm_infill: for fill-in-the-middle, put the suffix before the prompt
            lora_base: ignored
            no_perf: leave llama.cpp's timings out of its log
            verbose: by default the plan is printed; False prints nothing, and True adds llama.cpp's log
        """
        self._given = given = {**_arguments_in(locals()), **kwargs}
        advice.warn_of_unknown(kwargs, _KNOWN)
        check_number("seed", seed, 1 << 64, least=-(1 << 64), whole=True)
        check_number("last_n_tokens_size", last_n_tokens_size, 1 << 24, least=-1, whole=True)
        if last_n_tokens_size is None:
            raise TypeError("last_n_tokens_size must be a number, not None")
        variables = checked_mapping("chat_template_kwargs", chat_template_kwargs or {})
        asked = advice.without_langchain_rope(LoadSettings.among(given), kwargs)
        if asked.lora_path and not Path(asked.lora_path).is_file():
            raise ValueError(f"lora_path does not exist: {asked.lora_path}")
        request = load_request(
            checked_path("model_path", model_path),
            asked,
            draft_model=draft_model,
            prepare_context=self._prepare_context,
            other_files=[getattr(chat_handler, "clip_model_path", None)],
        )
        set_verbose(False)
        self._loader = loader = Loader(
            request, checked_path("mmproj", mmproj) if mmproj else None, load_progress
        )
        set_verbose(bool(verbose))
        try:
            with with_native_errors(ValueError, RuntimeError):
                others = {name: given[name] for name in LEFT_TO_STOCK.split()}
                super().__init__(
                    request.path, **loader.settings.arguments(), **others, verbose=bool(verbose)
                )
                loader.finish(self._ctx, self.model_params, self._stack)
        except BaseException:
            self.close()
            raise
        self._engine, self._drafters, self.plan = loader.engine, loader.drafters, loader.plan
        self._own, self._handlers = OwnSequence(self._engine), Handlers()
        self._low_level = LowLevel(self._engine, self._own, self._handlers)
        self._states = SavedStates(self._engine, self._own, self._drafters, loader.origin)
        self._template = chats.OwnTemplate(
            self._model,
            exists=bool(self.metadata.get("tokenizer.chat_template")),
            guessed_format=None if chat_format else self.chat_format,
        )
        if self._engine.prompt_cache.is_on_disk:
            weakref.finalize(self, at_exit(self._engine))
        # Given either of these, the stock constructor would reserve all the scores.
        self._logits_all, self.draft_model = bool(logits_all), draft_model
        self.chat_template_kwargs = variables
        self.set_seed(seed)
        if not vocab_only and (verbose is None or verbose):
            print(printable(dataclasses.replace(self.plan, notes=())), file=sys.stderr)
        for note in self.plan.notes:
            warnings.warn(note, RuntimeWarning, stacklevel=2)
        advice.warn_of_harm(asked, self.metadata)
        issue_warnings()

    def _new_model(self, *, path_model: str, params: Any, verbose: bool) -> Model:
        return self._loader.new_model(params)

    def _new_context(self, *, model: Model, params: Any, verbose: bool) -> Any:
        return self._loader.new_context(model, params, self._stack, verbose=verbose)

    def _prepare_context(self, params: Any) -> None:
        """For subclasses that need more of llama.cpp's parameters."""

    @classmethod
    def from_pretrained(
        cls,
        repo_id: str,
        filename: str | None,
        additional_files: list[str] | None = None,
        local_dir: StrPath | None = None,
        local_dir_use_symlinks: bool | str = "auto",
        cache_dir: StrPath | None = None,
        *,
        revision: str | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
        mmproj: StrPath | bool = False,
        **kwargs: Any,
    ) -> Self:
        """Loads the model on the Hugging Face hub that the glob `filename` matches.

        Args:
            repo_id: the repository, as `owner/name`
            filename: with None, the quant that has been downloaded, or else Q4_K_M
            additional_files: globs of more files to download
            local_dir: a plain folder for the files, in place of the hub's cache
            local_dir_use_symlinks: ignored
            cache_dir: the folder to use as the hub's cache
            revision: a branch, a tag or a commit; without it, a newer upload replaces no kept model
            token: for a gated or private repository; by default HF_TOKEN, or the hub's login
            local_files_only: use only what has been downloaded
            mmproj: the vision file: True for the model's own, a glob in the repository, or a local `Path`
            kwargs: the arguments of `Llama`
        """
        folders = {"local_dir": local_dir, "cache_dir": cache_dir}
        access = {"revision": revision, "token": token, "offline": local_files_only}
        paths = hub.download(repo_id, filename, additional_files or (), mmproj, **folders, **access)
        return cls(**paths, **kwargs)

    def close(self) -> None:
        """Frees the model, and saves its profile. Calls that are still running raise RuntimeError."""
        if hasattr(self, "_stack"):
            engine = getattr(self, "_engine", None)
            with engine.lock.closing() if engine else contextlib.nullcontext():
                self._model = self._ctx = self._batch = _Closed()
                super().close()
            lib.lh_trim_heap()
            issue_warnings()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        changeable = ["chat_handler", "draft_model", "chat_template_kwargs", "model_path"]
        changeable += ["chat_format"] * (self.chat_format != self._template.guessed_format)
        state = {name: value for name, value in self._given.items() if name in _KNOWN}
        state.pop("load_progress")
        state |= {name: getattr(self._loader.settings, name) for name in advice.LANGCHAIN_ROPE}
        return state | {name: getattr(self, name) for name in changeable} | {"seed": self._seed}

    @property
    def recommended_sampling(self) -> dict[str, Any]:
        """What the GGUF recommends, as a call's arguments: `llm(text, **llm.recommended_sampling)`."""
        return sampling.recommended(self._loader.facts.metadata)

    def cache_stats(self) -> CacheStats:
        """The expert cache's counters, also during a reply; all zero without a cache."""
        with self._engine.lock.lifetime:
            return expert_cache.cache_stats(self.ctx)

    def draft_stats(self) -> DraftStats:
        """The drafters' counters, also during a reply; all zero without one."""
        return self._drafters.speculator.counter.stats()

    @overload
    def create_completion(
        self,
        prompt: str | Sequence[int],
        *,
        stream: Literal[False] = False,
        **options: Unpack[CompletionOptions],
    ) -> Text: ...
    @overload
    def create_completion(
        self,
        prompt: str | Sequence[int],
        *,
        stream: Literal[True],
        **options: Unpack[CompletionOptions],
    ) -> Iterator[Text]: ...
    @overload
    def create_completion(
        self, prompt: str | Sequence[int], *, stream: bool, **options: Unpack[CompletionOptions]
    ) -> Text | Iterator[Text]: ...
    def create_completion(
        self,
        prompt: str | Sequence[int],
        suffix: str | None = None,
        max_tokens: int | None = 16,
        temperature: float = 0.8,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        logprobs: int | None = None,
        echo: bool = False,
        stop: str | Sequence[str] | None = [],
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        repeat_penalty: float = 1.0,
        top_k: int = 40,
        stream: bool = False,
        seed: int | None = None,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        model: str | None = None,
        stopping_criteria: StoppingCriteria | None = None,
        logits_processor: LogitsProcessors | None = None,
        grammar: LlamaGrammar | None = None,
        logit_bias: Mapping[int, float] | None = None,
        *,
        stream_options: Json | None = None,
        draft: Draft = AUTO,
        prompt_progress: PromptProgress | None = None,
    ) -> Any:
        """Continues a text or a list of tokens: OpenAI's completion or, with `stream`, its chunks.

        Args:
            prompt: a text, in which markers such as <|im_end|> become their own tokens, or tokens
            stream: give an iterator of chunks in place of the whole reply
        """
        options = _arguments_in(locals())
        with self._engine.lock.hold():
            completion = self._completion(options, self._loaded(draft))
            self._handlers.note_totals(completion.reply.header["id"], completion.reply.totals)
            return completion.chunks() if stream else completion.whole()

    if TYPE_CHECKING:
        __call__ = create_completion
    else:

        @functools.wraps(create_completion, assigned=["__doc__"])
        def __call__(self, *positional: Any, **named: Any) -> Any:
            # A subclass's create_completion gets every argument by name, and ours only if given.
            (bound := _COMPLETION.bind(self, *positional, **named)).apply_defaults()
            unused = {"self", *OUR_OPTIONS} - named.keys()
            return self.create_completion(
                **{k: v for k, v in bound.arguments.items() if k not in unused}
            )

    @overload
    def create_chat_completion(
        self,
        messages: Sequence[Json],
        *,
        stream: Literal[False] = False,
        **options: Unpack[ChatOptions],
    ) -> ChatReply: ...
    @overload
    def create_chat_completion(
        self, messages: Sequence[Json], *, stream: Literal[True], **options: Unpack[ChatOptions]
    ) -> Iterator[ChatChunk]: ...
    @overload
    def create_chat_completion(
        self, messages: Sequence[Json], *, stream: bool, **options: Unpack[ChatOptions]
    ) -> ChatReply | Iterator[ChatChunk]: ...
    def create_chat_completion(
        self,
        messages: Sequence[Json],
        functions: Sequence[Json] | None = None,
        function_call: str | Json | None = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: str | Tool | None = None,
        temperature: float = 0.2,
        top_p: float = 0.95,
        top_k: int = 40,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        stream: bool = False,
        stop: str | Sequence[str] | None = [],
        seed: int | None = None,
        response_format: Json | type | None = None,
        max_tokens: int | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repeat_penalty: float = 1.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        model: str | None = None,
        logits_processor: LogitsProcessors | None = None,
        grammar: LlamaGrammar | None = None,
        logit_bias: Mapping[int, float] | None = None,
        logprobs: bool | None = None,
        top_logprobs: int | None = None,
        *,
        stream_options: Json | None = None,
        chat_template_kwargs: Json | None = None,
        parallel_tool_calls: bool | None = None,
        continue_final_message: bool = False,
        max_completion_tokens: int | None = None,
        reasoning_effort: str | None = None,
        thinking_budget_tokens: int | None = None,
        draft: Draft = AUTO,
        prompt_progress: PromptProgress | None = None,
    ) -> Any:
        """Answers a conversation: OpenAI's chat completion or, with `stream`, its chunks.

        Reasoning comes apart from the answer, as `reasoning_content`.

        Args:
            messages: in OpenAI's shape; with `mmproj`, a content may have `image_url` parts
            stream: give an iterator of chunks in place of the whole reply
        """
        options = self._chat_options(_arguments_in(locals()))
        with self._engine.lock.hold():
            if not (template := self._template.for_chat(self, options)):
                return self._handlers.chat(self, self._for_handler(options))
            chat = self._chat(template, options, self._loaded(draft))
            return chat.chunks() if stream else chat.whole()

    def count_chat_tokens(self, messages: Sequence[Json], **options: Unpack[ChatOptions]) -> int:
        """The tokens of the prompt that `create_chat_completion` would read. The model does not run.

        Args:
            messages: as for that call; the template, tools, a schema and images all count
        """
        (call,) = calls_in_batch(Llama.create_chat_completion, "messages", [messages], options)
        call = self._chat_options(call)
        with self._engine.lock.hold():
            if not (template := self._template.for_chat(self, call)):
                return self._handlers.count(self, self._for_handler(call))
            return count_tokens(self._loaded(None), chats.conversation(template, call))

    def create_completions(
        self, prompts: Iterable[str | Sequence[int]], **options: Unpack[CompletionOptions]
    ) -> list[Text]:
        """`create_completion` for each prompt, in order. They are decoded together.

        Args:
            prompts: texts, or lists of tokens; the options apply to each
        """
        calls = calls_in_batch(Llama.create_completion, "prompts", prompts, options)
        with self._engine.lock.hold():
            model = self._loaded_for_batch(options.get("draft", AUTO))
            completions = [self._completion(call, model) for call in calls]
            self._run_together([each.reply for each in completions])
            replies: list[Any] = [each.whole() for each in completions]
            return replies

    def create_chat_completions(
        self, conversations: Iterable[Sequence[Json]], **options: Unpack[ChatOptions]
    ) -> list[ChatReply]:
        """`create_chat_completion` for each conversation, as `create_completions` for prompts.

        Args:
            conversations: lists of messages; the options apply to each
        """
        calls = calls_in_batch(
            Llama.create_chat_completion, "conversations", conversations, options
        )
        plain = [self._chat_options(call) for call in calls]
        with self._engine.lock.hold():
            if not (template := self._template.for_call(self, is_needed=True)):
                if len(calls) > 1 and self._given["n_parallel"] != 1:
                    warn_of_loop("only the model's own chat template can share a batch")
                return [self.create_chat_completion(call["messages"], **options) for call in calls]
            model = self._loaded_for_batch(options.get("draft", AUTO))
            batch = [self._chat(template, call, model) for call in plain]
            self._run_together([each.reply for each in batch])
            replies: list[Any] = [each.whole() for each in batch]
            return replies

    @overload
    async def acreate_completion(
        self,
        prompt: str | Sequence[int],
        *,
        stream: Literal[False] = False,
        **options: Unpack[CompletionOptions],
    ) -> Text: ...
    @overload
    async def acreate_completion(
        self,
        prompt: str | Sequence[int],
        *,
        stream: Literal[True],
        **options: Unpack[CompletionOptions],
    ) -> AsyncGenerator[Text, None]: ...
    async def acreate_completion(
        self,
        prompt: str | Sequence[int],
        *,
        stream: bool = False,
        **options: Unpack[CompletionOptions],
    ) -> Any:
        """`create_completion`, to be awaited. Cancelling it, or leaving its stream, stops the model.

        Args:
            prompt: a text, or tokens
            stream: give an asynchronous iterator of chunks in place of the whole reply
        """
        call = functools.partial(self.create_completion, prompt, stream=stream, **options)
        return await CallThread().reply(call, stream=stream)

    @overload
    async def acreate_chat_completion(
        self,
        messages: Sequence[Json],
        *,
        stream: Literal[False] = False,
        **options: Unpack[ChatOptions],
    ) -> ChatReply: ...
    @overload
    async def acreate_chat_completion(
        self, messages: Sequence[Json], *, stream: Literal[True], **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[ChatChunk, None]: ...
    async def acreate_chat_completion(
        self, messages: Sequence[Json], *, stream: bool = False, **options: Unpack[ChatOptions]
    ) -> Any:
        """`create_chat_completion`, to be awaited, and stopped as `acreate_completion` is.

        Args:
            messages: in OpenAI's shape
            stream: give an asynchronous iterator of chunks in place of the whole reply
        """
        call = functools.partial(self.create_chat_completion, messages, stream=stream, **options)
        return await CallThread().reply(call, stream=stream)

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = False) -> list[int]:
        """The text's tokens.

        Args:
            text: in UTF-8
            add_bos: begin with the model's first token, if it uses one
            special: markers such as <|im_end|> become their own tokens
        """
        if isinstance(self.tokenizer_, LlamaTokenizer):
            return list(super().tokenize(text, add_bos, special))
        return tokenize_around_breaks(super().tokenize, text, add_bos, special)

    def embed(
        self,
        input: str | list[str],
        normalize: bool = False,
        truncate: bool = False,
        return_count: bool = False,
    ) -> Any:
        """The embedding of a text, or a list of those of several. It needs `embedding=True`.

        Args:
            input: a text, or a list of texts
            normalize: give vectors of length 1
            truncate: cut a text that is longer than the context, in place of raising ValueError
            return_count: give a pair, with the number of tokens that were read
        """
        is_one = isinstance(input, str)
        named: dict[str, Any] = (
            {"input": input} if is_one else {f"input[{n}]": text for n, text in enumerate(input)}
        )
        with self._engine.lock.hold():
            if not self.context_params.embeddings:
                raise RuntimeError("the model must be created with embedding=True to embed")
            vectors, count = embeddings.embed(self._engine, self.tokenize, named, truncate=truncate)
            if normalize and self.pooling_type() != llama.LLAMA_POOLING_TYPE_RANK:
                vectors = list(map(embeddings.normalized, vectors))
        result = vectors[0].tolist() if is_one else [each.tolist() for each in vectors]
        return (result, count) if return_count else result

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        truncate: bool = False,
    ) -> RerankResponse:
        """A reranker's score for each document, best first. It needs `embedding=True, pooling_type=4`.

        Args:
            query: what the documents should answer
            documents: texts; a result's `index` is a place in this list
            top_n: the most results to give
            truncate: cut a document that does not fit the context, in place of raising ValueError
        """
        with self._engine.lock.hold():
            ranking.check_model(self._ctx, self._loader.facts)
            pairs = ranking.Pairs(self._model, functools.partial(as_text, self._model))
            found = ranking.rerank(
                self._engine, pairs, query, documents, top_n=top_n, truncate=truncate
            )
        return cast(RerankResponse, {"model": self.model_path, "object": "list", **found})

    # The stock constructor assigns to these three before there is an engine.

    @property
    def n_tokens(self) -> int:
        return self._own.view().length

    @n_tokens.setter
    def n_tokens(self, length: int) -> None:
        if hasattr(self, "_engine"):
            self._low_level.set_length(length)

    @property
    def input_ids(self) -> Tokens:
        return self._own.view().tokens

    @input_ids.setter
    def input_ids(self, tokens: Tokens) -> None:
        if hasattr(self, "_engine"):
            self.input_ids[: len(tokens)] = tokens

    @property
    def scores(self) -> Floats:
        return self._low_level.scores() if self._logits_all else self._unused_scores

    @scores.setter
    def scores(self, scores: Floats) -> None:
        self._unused_scores = scores

    @property
    def eval_logits(self) -> collections.deque[list[float]]:
        if self._logits_all or not self.n_tokens:
            return collections.deque(super().eval_logits)
        return collections.deque([self._low_level.last_logits()], maxlen=1)

    def set_seed(self, seed: int | None) -> None:
        """A `seed` of None or -1 gives different text every time."""
        self._seed = llama.LLAMA_DEFAULT_SEED if seed is None else int(seed) % 2**32

    def reset(self) -> None:
        """Forgets the tokens so far, and the prompts that the prompt cache has in RAM."""
        self._low_level.reset()

    def save_state(self) -> Any:
        """The tokens so far and the model's memory of them, as a `LlamaState` that can be pickled."""
        with self._engine.lock.hold():
            return self._states.save(self._seed)

    def load_state(self, state: Any) -> None:
        """Raises ValueError if other weights or settings made the `state`, which `save_state` gave."""
        with self._engine.lock.hold():
            self._handlers.note_length(0)
            self._states.load(state, may_hold_images=hasattr(self.chat_handler, "clip_model_path"))
            self.set_seed(state.seed)

    def eval(self, tokens: Sequence[int]) -> None:
        """Runs the `tokens` after those so far."""
        self._low_level.eval(tokens, every_logit=self._logits_all)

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
        """Draws the token that follows position `idx`; by default, the last that `eval` ran.

        `temp` is the temperature, and `penalize_nl` is ignored. The others are `create_completion`'s.
        """
        params = self._sampling({**locals(), "temperature": temp})
        with self._engine.lock.hold():
            return self._low_level.sample(Sampler(self._model, params), idx)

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

        Without `reset`, `tokens` follow those that the model already holds. `temp` is the
        temperature, and `penalize_nl` is ignored. The others are `create_completion`'s.
        """
        params = self._sampling({**locals(), "temperature": temp})
        with self._engine.lock.hold():
            sampler, drafting = Sampler(self._model, params), self._drafting(draft)
            steps = self._low_level.generate(
                tokens, sampler, stopping_criteria, drafting, reset=reset
            )
            return self._engine.lock.stream(steps)

    def _completion(self, options: Json, model: LoadedModel) -> Completion:
        self._handlers.stop_if_counting(
            lambda: prompt_tokens(model, options["prompt"], options["suffix"])
        )
        options = self._handlers.with_progress(options)
        return Completion(
            model,
            ReplyRequest.among(options, self._sampling(options), self.model_path),
            options["prompt"],
            options["suffix"],
            echo=bool(options["echo"]) and not options["stream"],
            is_chat=self._handlers.call is not None,
        )

    def _chat_options(self, given: Json) -> Json:
        options = chats.in_plain_json(given, self.chat_template_kwargs)
        return self._template.with_images_read(
            self, options, has_encoder=bool(self._loader.encoder)
        )

    def _for_handler(self, options: Json) -> Json:
        return for_handler(self._model, self.chat_handler, self.chat_format, options)

    def _chat(self, template: Template, options: Json, model: LoadedModel) -> Chat:
        conversation = chats.conversation(template, options)
        request = ReplyRequest.among(options, self._sampling(options), self.model_path)
        return Chat(model, request, conversation)

    def _run_together(self, replies: Sequence[Reply]) -> None:
        if len(replies) > 1 and self._engine.n_parallel == 1 and self._given["n_parallel"] != 1:
            cause = "each would take memory of its own; load the model with n_parallel=8, say"
            warn_of_loop(cause, stacklevel=4)
        run_together(replies, self._engine)

    def _sampling(self, arguments: Json) -> SamplingParams:
        pooled = self.pooling_type() != llama.LLAMA_POOLING_TYPE_NONE
        if self.context_params.embeddings and pooled and self._ctx.memory:
            raise ValueError(
                "this model was loaded for pooled embeddings, so it cannot generate: "
                "load it without embedding=True, or with pooling_type=0"
            )
        if (seed := arguments.get("seed")) is None:
            if self._seed != llama.LLAMA_DEFAULT_SEED:
                self._seed = random.Random(self._seed).randint(0, 2**32)
            seed = self._seed
        last_n = self.last_n_tokens_size if self.last_n_tokens_size >= 0 else self.n_ctx()
        return SamplingParams.among({**arguments, "seed": int(seed), "last_n": last_n})

    def _drafting(self, draft: Draft) -> Any:
        if draft == AUTO and (call := self._handlers.call):
            draft = call.draft
        return self._drafters.for_call(draft, self.draft_model)

    def _loaded(self, draft: Draft) -> LoadedModel:
        return LoadedModel(
            self._model,
            self._engine,
            self._own,
            self.tokenize,
            self.detokenize,
            self._drafting(draft),
            None if self.cache is None else CachedStates(self, self._states),
            self.spm_infill,
            self.verbose,
            self._loader.encoder,
        )

    def _loaded_for_batch(self, draft: Draft) -> LoadedModel:
        return dataclasses.replace(self._loaded(draft), cache=None, verbose=False)


def _arguments_in(variables: Json) -> dict[str, Any]:
    """From `locals()`, at the start of a method."""
    return {k: v for k, v in variables.items() if k not in ("self", "kwargs", "__class__")}


_COMPLETION = inspect.signature(Llama.create_completion)
_KNOWN = {*SETTINGS, *inspect.signature(Llama.__init__).parameters}
# Pickles name the public module, and the rest of llama-cpp-python's layer uses these classes.
Llama.__module__ = LlamaState.__module__ = LlamaDiskCache.__module__ = "llamahybrid"
llama_cache.LlamaDiskCache = LlamaDiskCache
for _module in (aliases.LAYER, Stock.__module__):
    vars(sys.modules[_module]).update(Llama=Llama, LlamaDiskCache=LlamaDiskCache)
