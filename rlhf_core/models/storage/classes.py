"""Choosing, from a model's configuration, the transformers class that loads it as a policy or as a reward model."""

from collections.abc import Callable
from functools import cache
from typing import Any

import transformers as hf
from transformers.modeling_layers import GenericForSequenceClassification

from rlhf_core.kernels.blocks import is_wrapper

ClassChoice = Callable[[Any], Any]  # from a configuration to a class with `from_pretrained` and `from_config`


def policy_class(config: Any) -> Any:
    """A multimodal model is loaded whole, so that what is exported is the model that came in."""
    saved_as_text_model = any(name.endswith("ForCausalLM") for name in config.architectures or ())
    if is_wrapper(config) and type(config) in hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not saved_as_text_model:
        return hf.AutoModelForImageTextToText
    return hf.AutoModelForCausalLM


def classifier_class(config: Any) -> Any:
    """transformers' own sequence classifier or, for a decoder that has none, one made from its generic parts."""
    decoders = (hf.MODEL_FOR_CAUSAL_LM_MAPPING, hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    is_decoder = any(type(config) in mapping for mapping in decoders)
    if type(config) in hf.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING or not is_decoder:
        return hf.AutoModelForSequenceClassification
    config_class: Any = type(config)
    return _generic_classifier(config_class)


@cache
def _generic_classifier(config_class: Any) -> Any:
    """A class that puts one linear layer, `score`, on the architecture's last token."""
    layers_class: Any = hf.MODEL_MAPPING[config_class]
    family = next(base for base in layers_class.__mro__[1:] if issubclass(base, hf.PreTrainedModel))

    def from_config(cls: Any, config: Any, trust_remote_code: bool = False, **options: Any) -> Any:
        return cls._from_config(config, **options)

    attributes = {
        "__module__": layers_class.__module__,  # transformers looks there for what the architecture supports
        "config_class": config_class,
        "base_model_prefix": family.base_model_prefix or "model",
        "from_config": classmethod(from_config),
        "get_input_embeddings": lambda model: model.base_model.get_input_embeddings(),
    }
    name = f"{layers_class.__name__.removesuffix('Model')}ForSequenceClassification"
    return type(name, (GenericForSequenceClassification, family), attributes)
