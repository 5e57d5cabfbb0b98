"""Looks up a Converter by a checkpoint's `model_type`."""

from steer.architectures import gemma3, gpt2, gptneox, lfm2, llama, phi2, qwen2, qwen3, qwen3moe
from steer.architectures.converter import Converter

_FAMILY_MODULES = (llama, qwen2, qwen3, qwen3moe, gpt2, gptneox, phi2, gemma3, lfm2)

CONVERTERS: frozendict[str, Converter] = frozendict(
    {module.CONVERTER.model_type: module.CONVERTER for module in _FAMILY_MODULES}
)
