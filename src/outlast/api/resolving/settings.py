"""Checks the engine's arguments, and fills in the defaults that depend on the model and the machine."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from msgspec.structs import replace

from outlast.api import pooling
from outlast.api.args import EngineArgs
from outlast.api.options import account_for_unused
from outlast.api.resolving import fit, large_models, model_impl, placement, speculation, state
from outlast.common import checks, environment, machine
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.fallback import Fallback
from outlast.common.ipc.worker_config import ModelSource, WorkerConfig
from outlast.common.logs import configure_logging, logger, warn_ignored, warn_once
from outlast.frontend import thinking
from outlast.frontend.adapters import Adapters
from outlast.frontend.hub.download import BeforeDownload, Download
from outlast.frontend.hub.model_files import FallBack, ModelFiles, find_tokenizer, resolve_model
from outlast.frontend.hub.repository import Repository
from outlast.frontend.images.media import Media
from outlast.frontend.pooling.settings import PoolingModel, pools
from outlast.frontend.sampling_params import FLOAT_FIELDS, SamplingParams
from outlast.frontend.settings import Settings
from outlast.frontend.tokenization.tokenizer import Tokenizer
from outlast.models.config import read_json
from outlast.models.decoder import Decoder
from outlast.models.loading.dummy import reader_of
from outlast.models.loading.quantized import FORMATS, format_name
from outlast.models.registry import describe
from outlast.models.vision import VisionFamily

_CPUS_VARIABLE = "VLLM_CPU_OMP_THREADS_BIND"
_GPU_AS_THREADS = 16  # for the default sizes of a step
# vLLM also names the kernels that it would run a format on.
_QUANTIZATIONS = {name: name for name in (*placement.ONLINE_QUANTIZATIONS, *FORMATS, "gguf")} | {
    "gptq_marlin": "gptq",
    "awq_marlin": "awq",
    "compressed_tensors": "compressed-tensors",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
}
# The formats between auto and gguf are vLLM's ways to read the same safetensors files.
_LOAD_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "gguf", "dummy")


def resolve(
    args: EngineArgs,
    backend: placement.BackendName | None = None,
    *,
    budget_bytes: int | None = None,
    only_downloads: bool = False,
) -> Settings:
    """Checks the arguments, and that the model will fit, before the download where possible.

    `backend` is given for workers on other machines, and `budget_bytes` for one of several models. With
    `only_downloads` the model may be meant for another machine, so too little memory here is only a warning.
    """
    fall_back = _first_answer(lambda *found: model_impl.fall_back(args, _config_overrides(args), *found))
    preview = functools.partial(_preview, fall_back, budget_bytes) if only_downloads or not backend else None
    check = fit.FitCheck(args, preview, refuses=not only_downloads)
    return _within(budget_bytes, _resolve(args, backend, fall_back, check.before_model, check.before_draft))


def _first_answer(fall_back: FallBack) -> FallBack:
    """A trace takes seconds, and is the same for every form of a model."""
    answers: list[Fallback | None] = []

    def once(repository: Repository, folder: Path, config: Mapping[str, Any]) -> Fallback | None:
        if not answers:
            answers.append(fall_back(repository, folder, config))
        return answers[0]

    return once


def _preview(fall_back: FallBack, budget_bytes: int | None, args: EngineArgs) -> WorkerConfig:
    """The worker that these arguments would start here, found without downloading any weights."""

    def give_up(*_: object) -> NoReturn:
        raise fit.NeedsWeightsError

    worker = _within(budget_bytes, _resolve(_without_weights(args), None, fall_back, give_up, give_up)).worker
    return replace(worker, cpu_layers=0) if budget_bytes else worker  # experts on the CPU need a server to themselves


def _without_weights(args: EngineArgs) -> EngineArgs:
    quantization = args.quantization or ("gguf" if args.load_format == "gguf" else None)
    return dataclasses.replace(args, load_format="dummy", quantization=quantization)


def _within(budget_bytes: int | None, resolved: Settings) -> Settings:
    if budget_bytes is None:
        return resolved
    draft = resolved.worker.draft and replace(resolved.worker.draft, memory_bytes=budget_bytes)
    return dataclasses.replace(resolved, worker=replace(resolved.worker, memory_bytes=budget_bytes, draft=draft))


def _resolve(
    args: EngineArgs,
    backend: placement.BackendName | None,
    fall_back: FallBack,
    before_model: BeforeDownload,
    before_draft: Callable[[ModelSource, Download], None],
) -> Settings:
    configure_logging()
    if args.log_level:
        logger.setLevel(checks.one_of("log_level", str(args.log_level).upper(), tuple(logging.getLevelNamesMapping())))
    is_local = backend is None
    dtype, backend = placement.asked_dtype(args), backend or placement.choose_backend(args)
    prefers_gguf = "gguf" in (args.load_format, args.quantization)
    account_for_unused(_without_config_path(args, prefers_gguf), on_gpu=backend == "cuda")
    spread = large_models.read_options(args, backend, is_local=is_local)
    reasoning_parser, constraint_defaults = _structured_outputs(args)
    if checks.one_of("tokenizer_mode", args.tokenizer_mode or "auto", ("auto", "hf", "slow")) == "slow":
        warn_ignored("tokenizer_mode=slow")
    load_format = checks.one_of("load_format", args.load_format or "auto", _LOAD_FORMATS)
    wants_transformers = model_impl.asked(args) == "transformers"
    policy = checks.one_of("scheduling_policy", args.scheduling_policy or "priority", ("priority", "fcfs"))
    max_log_len = None if args.max_log_len is None else checks.integer("max_log_len", args.max_log_len, 0)
    template_kwargs = checks.mapping("default_chat_template_kwargs", args.default_chat_template_kwargs)
    content_format = args.chat_template_content_format or "auto"
    checks.one_of("chat_template_content_format", content_format, ("auto", "string", "openai"))
    quantization = _QUANTIZATIONS.get(checks.one_of("quantization", args.quantization or None, (None, *_QUANTIZATIONS)))
    if (gpu_share := args.gpu_memory_utilization) is None:
        gpu_share = EngineArgs.gpu_memory_utilization
    gpu_share = checks.number("gpu_memory_utilization", gpu_share, 0, 1, low_allowed=False)
    threads, cache_bits = thread_count(args), placement.cache_bits(args, backend)
    step_tokens = _lowest(args, ("max_num_batched_tokens", "max_num_scheduled_tokens"), 1 << 20)
    sequences = _lowest(args, ("max_num_seqs", "max_num_active_seqs"), 1 << 16)
    cache_bytes = _positive("kv_cache_memory_bytes", args.kv_cache_memory_bytes, 1 << 60)
    if not cache_bytes and backend != "cuda" and (cache_gib := environment.positive_number("VLLM_CPU_KVCACHE_SPACE")):
        cache_bytes = min(int(cache_gib * 2**30), 1 << 60)
    max_logprobs = checks.integer("max_logprobs", 20 if args.max_logprobs is None else args.max_logprobs, -1)
    stall_timeout_s = _stall_timeout_s(args)
    max_adapters = _positive("max_loras", args.max_loras, 1024) or 8
    max_rank = _positive("max_lora_rank", args.max_lora_rank, 1 << 16)
    max_images, media = _max_images(args), _media(args)
    state_folder, disk_cache = state.open_state(args)
    drafting, wanted, tokenizer = speculation.read_options(args), pooling.read_options(args), None
    if args.tokenizer or args.tokenizer_revision:
        tokenizer = _repository(args, args.tokenizer or args.model, args.tokenizer_revision)

    repository, overrides = _repository(args, args.model, args.revision), _config_overrides(args)
    files = resolve_model(
        *(repository, overrides, args.model_family),
        dummy=load_format == "dummy",
        prefers_gguf=prefers_gguf,
        takes_images=bool(max_images),
        fall_back=fall_back,
        before_download=before_model,
    )
    if fallback := files.source.fallback:
        backend = "torch" if backend == "native" else backend
    elif wants_transformers:
        checks.unsupported("model_impl=transformers", "way to run a GGUF file on transformers' model code")
    if quantization not in (None, *placement.ONLINE_QUANTIZATIONS, found := format_name(files.source.config)):
        raise InvalidInputError(
            f"quantization is {args.quantization!r} and the checkpoint is {found or 'not quantized'}: leave it out.",
            "quantization",
        )
    pooled = None
    if pools(wanted, files):
        pooled = PoolingModel(
            wanted, repository, files, functools.partial(_load_tokenizer, files, tokenizer, repository)
        )
        files, max_images, drafting = pooled.files, 0, _without_generation(args, drafting)
    elif args.pooler_config or args.override_pooler_config:
        warn_once("pooler_config is ignored: the model generates text. To embed with it, set runner='pooling'.")
    max_draft_tokens = drafting.max_tokens * (backend == "native" if drafting.is_on is None else drafting.is_on)
    uses_predictor = bool(max_draft_tokens) and drafting.uses_predictor
    source = replace(files.source, is_text_only=not max_images, uses_predictor=uses_predictor)
    family, model = describe(source)
    spread = large_models.for_model(spread, model, args, is_traced=bool(fallback), on_gpu=backend == "cuda")
    if spread.ranks > 1 and model.predictor:
        family, model = describe(source := replace(source, uses_predictor=False))
    if model.is_encoder and not pooled:
        raise InvalidInputError(
            "The model's text is an encoder, which cannot generate: set runner='pooling'.", "runner"
        )
    if model.predictor:
        source = speculation.check_predictor(source, model)
    elif not fallback:
        reader_of(source, model, lambda share: None)  # refuses a mismatched checkpoint before any worker starts
    max_model_len = _max_model_len(args, model, fallback, pooled.usual_length() if pooled else None)
    stored = files.source.config.get("dtype") or files.source.config.get("torch_dtype")
    if model.is_encoder and stored != "bfloat16":  # on a GPU, bfloat16 would cost its vectors three bits
        stored = "float16"
    width = _GPU_AS_THREADS if backend == "cuda" else threads
    memory_bytes = machine.available_memory_bytes()
    journal_bytes = min(memory_bytes // 16, 256 << 20)
    tokenizer_bytes = 2048 * model.vocab_size  # still to be loaded, in this process
    tile_tokens = model.usual_tile_tokens if model.is_bidirectional else 0
    if model.is_encoder and not step_tokens:
        step_tokens = 8192 if backend == "cuda" else min(max(512 * width, 1024), 4096)
    step_tokens = step_tokens or max(min(max(128 * width, 256), 2048), 2 * tile_tokens)
    worker = WorkerConfig(
        model=replace(source, max_model_len=max_model_len),
        backend=backend,
        dtype=placement.choose_dtype(dtype, backend, stored=stored, overflows_float16=model.overflows_float16),
        quantization=quantization if quantization in placement.ONLINE_QUANTIZATIONS else None,
        cache_bits=cache_bits,
        instruction_set=args.instruction_set,
        threads=threads,
        cpus=environment.cpu_list(_CPUS_VARIABLE),
        max_model_len=max_model_len,
        max_sequences=sequences or min(max(64 * width, 128), 256),
        max_step_tokens=step_tokens,
        min_step_tokens=min(tile_tokens or 1, step_tokens),
        max_adapters=max_adapters if args.enable_lora else 0,
        memory_bytes=max(memory_bytes - journal_bytes - tokenizer_bytes, 0),
        gpu_share=gpu_share,
        uses_graphs=not (args.enforce_eager or fallback),  # transformers' code may branch on values
        max_draft_tokens=max_draft_tokens,
        cache_bytes=cache_bytes,
        disk_cache=state.for_worker(disk_cache, backend, is_local=is_local),
    )
    worker, draft = large_models.apply(spread, worker, model), None
    if drafting.draft and worker.max_draft_tokens:
        draft_files, draft_worker = speculation.resolve_draft(
            drafting.draft, drafting.draft_quantization, worker, functools.partial(before_draft, source)
        )
        worker, draft = replace(worker, draft=draft_worker), (draft_files.tokenizer_path, drafting.draft)
    defaults = _sampling_defaults(args, files)
    return Settings(
        files=files,
        tokenizer=tokenizer,
        draft_tokenizer=draft,
        repository=repository,
        code_revision=args.code_revision,
        vocab_size=model.vocab_size,
        pooling=pooled.settings(model.pooler, model.vocab_size) if pooled and model.pooler else None,
        vision_family=family if isinstance(family, VisionFamily) and not pooled else None,
        max_images=max_images,
        image_options=checks.mapping("mm_processor_kwargs", args.mm_processor_kwargs),
        media=media,
        adapters=Adapters(model, repository, enabled=bool(args.enable_lora), max_rank=max_rank),
        worker=worker,
        state_folder=state_folder,
        journal_bytes=journal_bytes,
        stall_timeout_s=stall_timeout_s,
        seed=None if args.seed is None else checks.integer("seed", args.seed),
        max_logprobs=max_logprobs,
        sampling_defaults=defaults,
        max_tokens_cap=defaults.get("max_tokens") if _sets_max_tokens(args) else None,
        template_kwargs=template_kwargs,
        content_format=content_format,
        constraint_defaults=constraint_defaults,
        expects_reasoning=bool(reasoning_parser or args.enable_reasoning),
        shares_prefixes=args.enable_prefix_caching is not False,
        logs_requests=args.enable_log_requests or args.disable_log_requests is False,
        logs_stats=not args.disable_log_stats,
        honours_priority=policy == "priority",
        max_log_len=max_log_len,
    )


def tasks_of(args: EngineArgs) -> tuple[str, ...]:
    """What the model does, found without downloading its weights."""
    return resolve(_without_weights(args)).tasks


def thread_count(args: EngineArgs) -> int:
    cpus = environment.cpu_list(_CPUS_VARIABLE)
    return _positive("num_threads", args.num_threads, 4096) or len(cpus) or machine.usable_cores()


def _without_config_path(args: EngineArgs, prefers_gguf: bool) -> EngineArgs:
    """vLLM needs hf_config_path for the GGUF files whose config it cannot derive. For other models it is refused."""
    if not (vars(args)["hf_config_path"] and (prefers_gguf or "gguf" in str(args.model).lower())):
        return args
    warn_once("hf_config_path is ignored: a GGUF file has its own config, which hf_overrides changes.")
    unset: dict[str, Any] = {"hf_config_path": None}
    return dataclasses.replace(args, **unset)


def _load_tokenizer(files: ModelFiles, own: Repository | None, model: Repository) -> Tokenizer:
    return Tokenizer(find_tokenizer(own) if own else files.tokenizer_path, origin=own or model)


def _without_generation(args: EngineArgs, drafting: speculation.Speculation) -> speculation.Speculation:
    """Accounts for the options that a pooling model cannot use."""
    if args.enable_lora:
        checks.unsupported("enable_lora", "LoRA adapters for pooling models. Merge the adapter into its model")
    if drafting.is_on:
        warn_ignored("Speculative decoding, for a pooling model,")
    return speculation.Speculation(False)


def _positive(name: str, value: object, most: int) -> int | None:
    return None if value is None else checks.integer(name, value, 1, most)


def _lowest(args: EngineArgs, names: tuple[str, ...], most: int) -> int | None:
    return min(filter(None, (_positive(name, getattr(args, name), most) for name in names)), default=None)


def _structured_outputs(args: EngineArgs) -> tuple[str | None, dict[str, bool]]:
    """Returns the reasoning parser, which vLLM also accepts in this config, and the defaults for every constraint."""
    config = checks.mapping("structured_outputs_config", args.structured_outputs_config)
    parser = config.pop("reasoning_parser", None) or args.reasoning_parser or None
    if config.pop("backend", "auto") != "auto":
        warn_ignored("structured_outputs_config.backend")
    defaults = {name: True for name, value in config.items() if value}
    for name in defaults:
        if name not in ("disable_any_whitespace", "disable_additional_properties", "disable_fallback"):
            checks.unsupported(f"structured_outputs_config.{name}", "such setting")
        checks.one_of(f"structured_outputs_config.{name}", config[name], (True, False))
    return checks.one_of("reasoning_parser", parser, (None, *thinking.PARSER_NAMES)), defaults


def _repository(args: EngineArgs, name: object, revision: str | None) -> Repository:
    if not isinstance(name, str | os.PathLike) or not name:
        checks.refuse("model", "a Hugging Face name, a folder or a GGUF file", name)
    return Repository(os.fspath(name), revision, args.download_dir, args.trust_remote_code, args.hf_token)


def _config_overrides(args: EngineArgs) -> dict[str, Any]:
    rope = {"rope_scaling": args.rope_scaling, "rope_theta": args.rope_theta}
    return {name: value for name, value in rope.items() if value} | checks.mapping("hf_overrides", args.hf_overrides)


def _stall_timeout_s(args: EngineArgs) -> float:
    if args.stall_timeout is not None:
        return checks.number("stall_timeout", args.stall_timeout, 0, low_allowed=False)
    return environment.positive_number("VLLM_ENGINE_ITERATION_TIMEOUT_S") or 60.0


def _max_images(args: EngineArgs) -> int:
    if args.language_model_only:
        return 0
    limit = checks.mapping("limit_mm_per_prompt", args.limit_mm_per_prompt).get("image", 999)
    return checks.integer("limit_mm_per_prompt", limit.get("count", 999) if isinstance(limit, dict) else limit, 0)


def _media(args: EngineArgs) -> Media:
    if checks.mapping("media_io_kwargs", args.media_io_kwargs).get("image"):
        checks.unsupported("media_io_kwargs.image", "options for decoding images")
    if args.media_io_kwargs:
        warn_ignored("media_io_kwargs, for video and audio,")
    folder = Path(args.allowed_local_media_path).expanduser().resolve() if args.allowed_local_media_path else None
    if folder and not folder.is_dir():
        checks.refuse("allowed_local_media_path", "a folder", args.allowed_local_media_path)
    domains = checks.listed("allowed_media_domains", args.allowed_media_domains or ())
    return Media(
        local_folder=folder,
        domains=tuple(checks.text("allowed_media_domains", domain).lower() for domain in domains),
        allows_private=bool(args.allow_private_media_urls),
        timeout_s=environment.positive_number("VLLM_IMAGE_FETCH_TIMEOUT") or Media.timeout_s,
    )


def _max_model_len(args: EngineArgs, model: Decoder, fallback: Fallback | None, usual: int | None) -> int:
    if args.max_model_len in (None, -1):
        return min(model.context_length, usual or 1 << 26, 1 << 26)
    wanted = checks.integer("max_model_len", args.max_model_len, 2, 1 << 26)
    if wanted > model.context_length and fallback and fallback.trace.limited_by:
        checks.refuse("max_model_len", f"at most {model.context_length} ({fallback.trace.limited_by})", wanted)
    if wanted > model.context_length and model.position_embedding:
        checks.refuse(
            "max_model_len", f"at most the {model.context_length} positions that the model has learned", wanted
        )
    if wanted > model.context_length and not environment.flag("VLLM_ALLOW_LONG_MAX_MODEL_LEN"):
        raise InvalidInputError(
            f"max_model_len is {wanted} and the model was trained for {model.context_length}. Lower it, or set "
            "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1.",
            "max_model_len",
        )
    return wanted


def _sampling_defaults(args: EngineArgs, files: ModelFiles) -> dict[str, Any]:
    match args.generation_config:
        case "auto" | None:
            config = files.generation_config
        case "vllm":
            config = {}
        case folder:
            config = read_json(Path(str(folder)) / "generation_config.json")
    config = config | checks.mapping("override_generation_config", args.override_generation_config)
    names = {name: name for name in (*FLOAT_FIELDS, "top_k")} | {"max_new_tokens": "max_tokens"}
    defaults = {ours: config[name] for name, ours in names.items() if config.get(name) is not None}
    SamplingParams(**defaults)  # a bad default fails the start, and not every request
    return defaults


def _sets_max_tokens(args: EngineArgs) -> bool:
    """Whether the operator set max_new_tokens, which makes it a cap. The model's own value is only a default."""
    has_own_config = args.generation_config not in (None, "auto", "vllm")
    return has_own_config or "max_new_tokens" in (args.override_generation_config or {})
