"""The built-in families, by the model_type of config.json. Each is imported only when it is used."""

from outlast.common.errors import InvalidInputError

_BUILT_IN = {
    "bert": "bert:Bert",
    "camembert": "bert:Roberta",
    "deepseek_v3": "deepseek:DeepseekV3",
    "distilbert": "bert:DistilBert",
    "gemma2": "gemma:Gemma2",
    "gemma3": "gemma3_vision:Gemma3Vision",
    "gemma3_text": "gemma:Gemma3",
    "gemma4": "gemma4_vision:Gemma4",
    "gemma4_text": "gemma4:Gemma4Text",
    "gemma4_unified": "gemma4_unified:Gemma4Unified",
    "gemma4_unified_text": "gemma4_unified:Gemma4UnifiedText",
    "glm4_moe_lite": "deepseek:Glm4MoeLite",
    "gpt2": "gpt2:Gpt2",
    "gpt_oss": "gpt_oss:GptOss",
    "granite": "granite:Granite",
    "granitemoehybrid": "granite:GraniteMoeHybrid",
    "idefics3": "idefics3:Idefics3",
    "lfm2": "lfm2:Lfm2",
    "lfm2_moe": "lfm2:Lfm2Moe",
    "llama": "llama:Llama",
    "llava": "llava:Llava",
    "ministral3": "mistral:Ministral3",
    "mistral": "mistral:Mistral",
    "mistral3": "mistral3:Mistral3",
    "mixtral": "mistral:Mixtral",
    "modernbert": "modernbert:ModernBert",
    "mpnet": "bert:Mpnet",
    "nemotron_h": "nemotron:NemotronH",
    "nomic_bert": "nomic_bert:NomicBert",
    "olmo3": "olmo:Olmo3",
    "phi3": "phi3:Phi3",
    "qwen2": "qwen:Qwen2",
    "qwen2_5_vl": "qwen_vl:Qwen25Vl",
    "qwen2_moe": "qwen:Qwen2Moe",
    "qwen2_vl": "qwen_vl:Qwen2Vl",
    "qwen3": "qwen:Qwen3",
    "qwen3_5": "qwen3_vl:Qwen35",
    "qwen3_5_moe": "qwen3_vl:Qwen35Moe",
    "qwen3_5_moe_text": "qwen3_5:Qwen35MoeText",
    "qwen3_5_text": "qwen3_5:Qwen35Text",
    "qwen3_moe": "qwen:Qwen3Moe",
    "qwen3_next": "qwen3_5:Qwen3Next",
    "qwen3_vl": "qwen3_vl:Qwen3Vl",
    "qwen3_vl_moe": "qwen3_vl:Qwen3VlMoe",
    "qwen4": "qwen4:Qwen4",
    "qwen4_exp": "qwen4:Qwen4Moe",
    "qwen4_exp_text": "qwen4:Qwen4MoeText",
    "qwen4_moe": "qwen4:Qwen4Moe",
    "qwen4_moe_text": "qwen4:Qwen4MoeText",
    "qwen4_text": "qwen4:Qwen4Text",
    "roberta": "bert:Roberta",
    "smollm3": "llama:SmolLm3",
    "smolvlm": "idefics3:Idefics3",
    "xlm-roberta": "bert:Roberta",
}


def built_in_types() -> list[str]:
    return list(_BUILT_IN)


def built_in_path(model_type: str) -> str:
    if model_type not in _BUILT_IN:
        raise InvalidInputError(
            f"The model's type is {model_type!r}, which Outlast does not support: pick one of {', '.join(_BUILT_IN)}, "
            "or describe it in a family of your own and pass that as model_family.",
            "model",
        )
    return f"outlast.models.families.{_BUILT_IN[model_type]}"
