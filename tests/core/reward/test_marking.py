import numpy as np
import pytest
import torch
import transformers as hf

from rlhf_core.distributed.optimiser import Optimiser
from rlhf_core.models.classifier import Classifier
from rlhf_core.models.encoding import Encoder
from rlhf_core.reward import training
from rlhf_core.reward.examples import prepare_examples
from rlhf_core.reward.marking import DEPTH, ENCODERS, FILLER, REPEATED, marking_loss, marks_of
from rlhf_core.reward.settings import RewardTraining
from rlhf_core.runtime.reporter import SILENT
from tests import tiny
from tests.core.reward.test_tournament import reward_model, tournament


def marked(marks, column):
    return np.flatnonzero(marks[:, column]).tolist()


def marked_examples(model, votes=None):
    examples = prepare_examples(model, votes or tournament(9, (1, 0)), RewardTraining(), 0, SILENT)
    return [example for example in examples if example.marks]


def test_both_copies_of_a_run_of_six_tokens_are_marked_and_shorter_runs_are_not():
    run = (1, 2, 3, 4, 5, 6)
    assert marked(marks_of((*run, 9, *run), ()), REPEATED) == [*range(6), *range(7, 13)]
    assert not marks_of((*run[:5], 9, *run[:5], 8), ()).any()


@pytest.mark.parametrize("text_format", ["pair", "plain"])
def test_an_answer_that_quotes_its_prompt_does_not_repeat_itself(tmp_path, text_format):
    votes = tournament(9, (1, 0), prompt="the film is good. ")
    model = reward_model(tmp_path, text_format=text_format)
    quoting = model.encode(votes[0].prompt, "the film is good.")
    marks = next(example.marks[0] for example in marked_examples(model, votes) if example.sequences[0] == quoting)
    assert not marks.any()


@pytest.mark.parametrize(
    ("padded", "filler"),
    [
        ((1, 5, 2, 3, 7, 8, 5), [4, 5]),  # after the answer
        ((1, 5, 7, 8, 2, 3, 5), [2, 3]),  # before it
        ((1, 5, 2, 3, 7, 3, 5), [4, 5]),  # it ends as the answer does
    ],
)
def test_the_filler_is_what_was_added(padded, filler):
    assert marked(marks_of(padded, (1, 5, 5), unpadded=(1, 5, 2, 3, 5)), FILLER) == filler


def test_only_an_encoder_in_a_tournament_gets_marks(tmp_path):
    encoder = reward_model(tmp_path / "encoder")
    assert {bool(example.targets) for example in marked_examples(encoder)} == {False}  # variants, which have no votes
    assert not marked_examples(encoder, tournament(8, (1, 0)))
    assert not marked_examples(reward_model(tmp_path / "decoder", "llama"))


@pytest.mark.parametrize(("max_length", "fewest"), [(128, 36), (36, 4)])
def test_a_text_without_its_marked_filler_is_the_one_that_beats_it(tmp_path, max_length, fewest):
    checked = 0
    model = reward_model(tmp_path, max_length=max_length)
    for example in marked_examples(model, tournament(9, (1, 0), sentence="film is {}.")):
        assert not example.marks[0][:, FILLER].any()
        for pair in example.artefacts:
            is_filler = example.marks[pair.second][:, FILLER]
            if is_filler.any():
                assert tuple(np.array(example.sequences[pair.second])[~is_filler]) == example.sequences[pair.first]
                checked += 1
    assert checked > fewest


@pytest.mark.parametrize("hardware", [{}, {"micro_batch_tokens": 4}, {"gradient_checkpointing": True}])
def test_the_gradient_is_that_of_reading_each_text_alone(tmp_path, hardware):
    model = reward_model(tmp_path, **hardware)
    network, settings = model.classifier.model, RewardTraining()
    examples = prepare_examples(model, tournament(9, (1, 0)), settings, 0, SILENT)
    batch = [examples[-1], examples[0], examples[-20]]
    assert [bool(example.marks) for example in batch] == [True, False, True]

    loss = 0
    for example in batch:
        outputs = [
            network(
                torch.tensor([sequence]),
                token_type_ids=torch.tensor([model.encoder.token_types(sequence)]),
                output_hidden_states=True,
            )
            for sequence in example.sequences
        ]
        loss += training.example_loss(torch.cat([output.logits for output in outputs]), example, settings)
        if example.marks:
            loss += marking_loss([output.hidden_states[2][0] for output in outputs], example.marks)
    expected = torch.autograd.grad(loss / 3, list(network.parameters()))

    optimiser = Optimiser("reward model", network.parameters(), model.classifier.hardware, 1e-3)
    training.accumulate_gradients(model, batch, lambda e, r: training.example_loss(r, e, settings), optimiser, 0)
    torch.testing.assert_close([p.grad for p in network.parameters()], list(expected), atol=1e-4, rtol=1e-3)


def test_training_teaches_the_marks(tmp_path):
    model = reward_model(tmp_path)
    examples = marked_examples(model)

    @torch.no_grad()
    def loss():
        return sum(marking_loss(model.classifier.read_padded(e.sequences, DEPTH).states, e.marks) for e in examples)

    before = loss()
    training.train_reward_model(model, tournament(9, (1, 0)), RewardTraining(learning_rate=0.003), 0, tmp_path)
    assert loss() < before / 2


@pytest.mark.parametrize("family", sorted(ENCODERS))
def test_each_family_gives_the_states_that_transformers_does(family):
    sizes = tiny.SIZES | {"num_hidden_layers": 3, "vocab_size": 32, "pad_token_id": 1 if family == "mpnet" else 0}
    network = hf.AutoModelForSequenceClassification.from_config(hf.AutoConfig.for_model(family, **sizes))
    classifier = Classifier(network, Encoder(tiny.tokenizer(), "plain"), tiny.cpu())
    sequences = [(7, 8, 9, 10, 11), (12, 13)]
    expected = [network(torch.tensor([each]), output_hidden_states=True).hidden_states[2][0] for each in sequences]
    torch.testing.assert_close(classifier.read_padded(sequences, DEPTH).states, expected, atol=1e-4, rtol=1e-3)


def test_large_states_cost_no_more_than_normalised_ones():
    states = torch.randn(13, 32, generator=torch.Generator().manual_seed(0))
    marks = [marks_of((*range(6), 9, *range(6)), ())]
    torch.testing.assert_close(marking_loss([1000 * states], marks), marking_loss([3 * states], marks))
