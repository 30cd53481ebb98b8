"""Runs llama.cpp's own converters on the tests' checkpoints, in this process, and rewrites the files that they make."""

import contextlib
import functools
import importlib
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import safetensors.torch
import torch
import transformers

from tests.support.published import llama_cpp_source

_FILE_TYPES = {"F32": "ALL_F32"}


@functools.cache
def _modules():
    return {}


@contextlib.contextmanager
def _llama_cpp():
    """The converter needs its own version of the gguf package, which must not replace the installed one."""

    def take():
        names = [name for name in sys.modules if name.partition(".")[0] in ("gguf", "conversion")]
        return {name: sys.modules.pop(name) for name in names}

    installed, source = take(), llama_cpp_source()
    sys.modules.update(_modules())
    try:
        with mock.patch.object(sys, "path", [str(source / "gguf-py"), str(source), *sys.path]):
            yield importlib.import_module("conversion"), importlib.import_module("gguf")
    finally:
        _modules().update(take())
        sys.modules.update(installed)


def convert(folder, path, outtype="F32", *, mmproj=False, real_vocabulary=False, **options):
    """convert_hf_to_gguf.py. `options` go to its model class, such as fuse_qkv or split_max_tensors.

    It knows tokenizers by a hash, and expects one kind for each architecture. So unless `real_vocabulary` is set, it is
    told that this one is a byte-level BPE that splits text as GPT-2 does, like `byte_level_tokenizer`.
    """
    with _llama_cpp() as (conversion, their_gguf), torch.inference_mode():
        config = conversion.ModelBase.load_hparams(Path(folder), False)
        model_type = conversion.ModelType.MMPROJ if mmproj else conversion.ModelType.TEXT
        kind = conversion.get_model_class(conversion.get_model_architecture(config, model_type), mmproj=mmproj)
        file_type = their_gguf.LlamaFileType[_FILE_TYPES.get(outtype, f"MOSTLY_{outtype}")]
        text = config.get("text_config", config)
        has_mtp = text.get("mtp_num_hidden_layers") or text.get("num_nextn_predict_layers")
        with mock.patch.object(kind, "no_mtp", not has_mtp, create=True), contextlib.ExitStack() as patches:
            if not real_vocabulary:  # nomic-bert's class would refuse a BPE
                patches.enter_context(
                    mock.patch.object(kind, "_is_tokenizer_xlmroberta", return_value=False, create=True)
                )
            model = kind(Path(folder), file_type, Path(path), eager=True, **options)
            model = getattr(model, "impl", model)  # Mistral 3's class only wraps another
            if not (real_vocabulary or mmproj):
                model.get_vocab_base_pre, model.set_vocab = lambda tokenizer: "gpt-2", model._set_vocab_gpt2
                as_saved = transformers.PreTrainedTokenizerFast.from_pretrained  # Qwen's class would add tokens
                patches.enter_context(mock.patch.object(transformers.AutoTokenizer, "from_pretrained", as_saved))
            model.write()
    return str(path)


def convert_llava_encoder(folder, path):
    """LLaVA 1.5's mmproj comes from an older script, which takes the encoder and the projector apart from the model."""
    model, scratch = transformers.LlavaForConditionalGeneration.from_pretrained(folder).float(), Path(f"{path}.parts")
    tower = model.model.vision_tower
    tower.save_pretrained(scratch)
    projector = model.model.multi_modal_projector.state_dict(prefix="multi_modal_projector.")
    torch.save(projector, scratch / "llava.projector")
    if not hasattr(tower, "vision_model"):  # the script was written when transformers still had this wrapper
        tower = torch.nn.ModuleDict({"vision_model": tower})
    script = llama_cpp_source() / "tools/mtmd/legacy-models/convert_image_encoder_to_gguf.py"
    arguments = ["-m", scratch, "--llava-projector", scratch / "llava.projector", "--clip-model-is-vision", "--use-f32"]
    with (
        _llama_cpp(),
        mock.patch.object(sys, "argv", list(map(str, [script, *arguments]))),
        mock.patch.object(transformers.CLIPVisionModel, "from_pretrained", return_value=tower),
    ):
        runpy.run_path(str(script))
    shutil.move(scratch / "mmproj-model-f32.gguf", path)
    shutil.rmtree(scratch)
    return str(path)


def fit_to_q8_0(folder):
    """Redraws a checkpoint's matrices so that Q8_0 holds them exactly, whichever values end up in a block together.

    They are integers times a power of two, and half of them are 127 or -127, so that every block has one of those.
    """
    path, random = Path(folder, "model.safetensors"), torch.Generator().manual_seed(0)
    tensors = safetensors.torch.load(path.read_bytes())
    for name, tensor in tensors.items():
        if tensor.ndim > 1:
            integers = torch.randint(-254, 255, tensor.shape, generator=random).clamp(-127, 127)
            tensors[name] = (integers * 2 ** (tensor.float().std() / 104).log2().round()).to(tensor.dtype)
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    return str(folder)


def rewrite(path, new_path, *, metadata=None, tensors=None):
    """Copies a GGUF file with the gguf package. A change to None removes the entry.

    A tensor is given as a float array, or as the name of a block type and an array of bytes.
    """
    reader, metadata, tensors = gguf.GGUFReader(path), dict(metadata or {}), tensors or {}
    architecture = metadata.pop("general.architecture", reader.fields["general.architecture"].contents())
    writer = gguf.GGUFWriter(new_path, architecture)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in ("general.architecture", *metadata):
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in ({each.name: (each.tensor_type.name, each.data) for each in reader.tensors} | tensors).items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[1], raw_dtype=gguf.GGMLQuantizationType[tensor[0]])
        elif tensor is not None:
            writer.add_tensor(name, np.asarray(tensor, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(new_path)
