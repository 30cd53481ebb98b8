"""Small random pooling models, and a way to run them without a worker process."""

import json
import mmap
from array import array
from pathlib import Path

import numpy as np
import transformers
from tokenizers import processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from outlast import EngineArgs, PoolingParams
from outlast.api.resolving import settings
from outlast.common.ipc.messages import Add
from outlast.common.ipc.progress import ProgressPage
from outlast.common.machine import memory_file
from outlast.frontend.processor import Processor
from outlast.frontend.request import Prompt
from outlast.worker import startup
from outlast.worker.stepper import Stepper
from tests.support import PROSE
from tests.support.checkpoints import BOS, EOS, IM_END, SHAPE, VOCAB_SIZE, byte_level_tokenizer, save_random

TEXTS = [PROSE[start : start + size] for start, size in ((0, 1), (7, 40), (50, 450), (3, 130), (300, 17), (9, 260))]

_ENCODER = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 102,
    "intermediate_size": 203,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 400,
    "initializer_range": 0.12,
    "pad_token_id": IM_END,
}
_IDS = dict.fromkeys(("bos_token_id", "cls_token_id"), BOS) | dict.fromkeys(("eos_token_id", "sep_token_id"), EOS)
_SHAPES = {
    "bert": _ENCODER,
    "roberta": _ENCODER | {"type_vocab_size": 1},
    "xlm-roberta": _ENCODER | {"type_vocab_size": 1},
    "mpnet": _ENCODER,
    "nomic_bert": _ENCODER,
    "modernbert": _ENCODER | _IDS | {"num_hidden_layers": 4, "local_attention": 22, "classifier_pooling": "mean"},
    "distilbert": {"vocab_size": VOCAB_SIZE, "dim": 102, "hidden_dim": 203, "n_layers": 2, "n_heads": 3}
    | {"initializer_range": 0.12, "pad_token_id": IM_END},
    "gemma3_text": SHAPE
    | {"use_bidirectional_attention": True, "sliding_window": 38, "num_hidden_layers": 6, "pad_token_id": IM_END},
}


def save_pooling_model(folder, model_type, labels=0, **overrides):
    """A base model, or with `labels` a classifier. Its tokenizer frames a pair as BERT's does, and has no template."""
    entries = _SHAPES.get(model_type, SHAPE | {"pad_token_id": IM_END}) | ({"num_labels": labels} if labels else {})
    config = AutoConfig.for_model(model_type, **entries | overrides)
    backend = byte_level_tokenizer().backend_tokenizer
    pair = "<s> $A </s> $B </s>" if entries.get("type_vocab_size") == 1 else "<s> $A </s> $B:1 </s>:1"
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", pair, [("<s>", BOS), ("</s>", EOS)])
    names = ["input_ids", "attention_mask"] + ["token_type_ids"] * (model_type in ("bert", "nomic_bert"))
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<|im_end|>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=names, **special)
    tokenizer.save_pretrained(folder)
    kind = AutoModelForSequenceClassification if labels else AutoModel
    return save_random(folder, lambda: kind.from_config(config))


def write_modules(folder, *modules, **transformer):
    """Writes sentence-transformers' older layout. Each module after the first is its class and its config, if any."""
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate(modules, 1):
        path = f"{index}_{kind}"
        listed.append({"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"})
        if config is not None:
            Path(folder, path).mkdir(exist_ok=True)
            Path(folder, path, "config.json").write_text(json.dumps(config))
    Path(folder, "modules.json").write_text(json.dumps(listed))
    Path(folder, "sentence_bert_config.json").write_text(json.dumps(transformer))
    return str(folder)


class InProcess:
    """The engine's processor and a worker's parts, in this process."""

    def __init__(self, model, backend="native", **args):
        self.settings = settings.resolve(EngineArgs(str(model), num_threads=2, **args), backend)
        self.processor, self.steps = Processor(self.settings, lambda: 1 << 30), []
        files = memory_file("weights"), memory_file("cache")
        self.parts = startup.build(self.settings.worker, ProgressPage(mmap.mmap(-1, 64)), *files, lambda share: None)

    def run(self, requests):
        scheduler, runner = self.parts.scheduler, self.parts.runner
        self.steps.clear()
        stepper = Stepper(
            scheduler, runner, overlaps=runner.backend.traits.overlaps, set_spans=lambda _: None, send=self.steps.append
        )
        scheduler.apply_commands(
            [Add(at, array("i", each.token_ids).tolist(), each.sequence) for at, each in enumerate(requests)]
        )
        while not stepper.is_idle:
            stepper.step()
        self.updates = {each.sequence_id: each for step in self.steps for each in step.updates if each.finished}
        return np.stack([each.output.finishing.apply(self.updates[at].pooled) for at, each in enumerate(requests)])

    def encode(self, texts, **params):
        task, prompts = self.settings.pooling.task, list(map(Prompt, texts))
        return self.run(self.processor.prepare_pooling(task, prompts, PoolingParams(**params)))

    def score(self, query, documents, template=None, **params):
        prompts = [Prompt(query)], list(map(Prompt, documents))
        return self.run(self.processor.prepare_scores(*prompts, PoolingParams(**params), template).requests)


def cosines(ours, theirs):
    ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
    return (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
