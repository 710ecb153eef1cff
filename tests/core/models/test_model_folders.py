"""Folders that are not a plain model, revisions on the Hub, and where an export stops."""

import json

import huggingface_hub
import peft
import pytest
import torch
import transformers as hf

from rlhf_core.errors import InputError
from rlhf_core.generation.policy import Policy
from rlhf_core.models.settings import PolicySettings, Sampling
from rlhf_core.models.storage.finding import find_config, find_model
from rlhf_core.reward.model import RewardModel
from tests import tiny
from tests.core.models.test_fast_path import EPISODES
from tests.core.models.test_model_families import plain_log_probs


@pytest.fixture(autouse=True)
def _private_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))


def load_policy(folder, **sampling):
    return Policy.load(find_model(str(folder)), Sampling(max_new_tokens=8, **sampling), tiny.cpu())


def save_adapter(folder, kind=hf.AutoModelForCausalLM, task=None, **options):
    base = kind.from_pretrained(tiny.save(folder / "base", tiny.model("llama")), **options)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, task_type=task)
    adapted = peft.get_peft_model(base, config).eval()
    adapted.save_pretrained(folder / "adapter")
    return adapted


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_peft_folder_is_a_policy_that_computes_what_peft_does(tmp_path):
    adapted = save_adapter(tmp_path)
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="base")  # as seen from its parent
    scored = load_policy(tmp_path / "adapter").decoder.log_probs(EPISODES)
    torch.testing.assert_close(scored, plain_log_probs(adapted, EPISODES), atol=1e-4, rtol=0)
    assert not torch.allclose(scored, load_policy(tmp_path / "base").decoder.log_probs(EPISODES), atol=1e-3)
    assert find_config(str(tmp_path / "adapter")) == tmp_path / "base"

    identity = find_model(str(tmp_path / "adapter")).identity
    tiny.save(tmp_path / "base", tiny.model("llama", seed=1))
    assert find_model(str(tmp_path / "adapter")).identity != identity


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
@pytest.mark.parametrize("layer", ["lm_head", "embed_tokens"])
def test_an_adapter_on_one_of_two_tied_layers_leaves_the_other_alone(tmp_path, layer):
    tiny.save(tmp_path / "base", tiny.model("llama", tie_word_embeddings=True))
    config = peft.LoraConfig(r=2, target_modules=[layer], init_lora_weights=False)
    adapted = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    scored = load_policy(tmp_path / "adapter").decoder.log_probs(EPISODES)
    torch.testing.assert_close(scored, plain_log_probs(adapted, EPISODES), atol=1e-3, rtol=0)


def test_a_peft_reward_model_keeps_its_head(tmp_path):
    adapted = save_adapter(tmp_path, hf.AutoModelForSequenceClassification, "SEQ_CLS", num_labels=1)
    reward = RewardModel.load(find_model(str(tmp_path / "adapter")), tiny.cpu())
    expected = adapted(torch.tensor([reward.encode("the film", " is good")])).logits.item()
    assert reward.raw_scores(["the film"], [" is good"]) == pytest.approx([expected], abs=1e-4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"base_model_name_or_path": "/no/such/model"}, "adapter for /no/such/model, where there is no base"),
        ({"base_model_name_or_path": None}, "has no base_model_name_or_path"),
        ({"target_modules": ["q_proj", "v_proj"]}, "does not fit .* it lacks .*v_proj"),
    ],
)
@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_an_adapter_that_cannot_be_merged_says_why(tmp_path, change, cause):
    save_adapter(tmp_path)
    edit_json(tmp_path / "adapter/adapter_config.json", **change)
    with pytest.raises(InputError, match=cause):
        find_model(str(tmp_path / "adapter"))


@pytest.mark.parametrize(("name", "cause"), [("pytorch_model.bin", "a pickle .* can run code"), ("m.gguf", "GGUF")])
def test_other_weight_files_are_refused_for_what_they_are(tmp_path, name, cause):
    (tiny.save(tmp_path, tiny.model()) / "model.safetensors").rename(tmp_path / name)
    with pytest.raises(InputError, match=cause):
        find_model(str(tmp_path))


@pytest.mark.parametrize("method", ["gptq", "awq", "bitsandbytes", "compressed-tensors"])
def test_a_quantised_model_is_refused_by_its_method(tmp_path, method):
    edit_json(tiny.save(tmp_path, tiny.model()) / "config.json", quantization_config={"quant_method": method})
    with pytest.raises(InputError, match=f"is quantised \\({method}\\)"):
        load_policy(tmp_path)


def test_a_revision_is_asked_of_the_hub_and_its_commit_is_the_identity(tmp_path, monkeypatch):
    asked = []

    def snapshot_download(repository, revision, **options):
        asked.append((repository, revision))
        return tiny.save(tmp_path / "c0ffee", tiny.model())

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    name = PolicySettings(model="team/model", revision="refs/pr/2").model
    assert find_model(name).identity == "team/model@c0ffee"
    find_model(name, commit="c0ffee")
    assert asked == [("team/model", "refs/pr/2"), ("team/model", "c0ffee")]
    with pytest.raises(InputError, match="is a folder, and only a model on the Hub has a revision"):
        find_model(f"{tmp_path}@main")


def test_an_export_stops_in_plain_transformers_wherever_training_did(tmp_path):
    """The template's end of turn is not the model's EOS, and `stop_after` adds a word."""
    base = tiny.save(tmp_path / "base", tiny.model("llama"), tiny.tokenizer(chat=True))
    policy = load_policy(base, stop_after=("film",))
    policy.save(tmp_path / "export")
    listed = hf.GenerationConfig.from_pretrained(tmp_path / "export").eos_token_id
    assert listed == policy.stop_tokens
    assert {"</s>", "<end>", "film"} <= set(policy.encoder.tokenizer.convert_ids_to_tokens(listed))

    again = load_policy(tmp_path / "export", stop_after=("film",))
    texts = [answer.text for answer in tiny.replies(again, tiny.prompts(40), seed=0)]
    assert texts == [answer.text for answer in tiny.replies(policy, tiny.prompts(40), seed=0)]
    assert any(text.endswith("film") for text in texts)


def test_a_classifier_with_a_chat_template_reads_a_chat_and_not_a_pair(tmp_path):
    tiny.save(tmp_path, tiny.classifier("bert"), tiny.tokenizer(chat=True))
    assert RewardModel.load(find_model(str(tmp_path)), tiny.cpu()).scoring.format == "chat"
