import numpy as np
import pytest
import torch

from rlhf_core.distributed.optimiser import Optimiser
from rlhf_core.models.storage.finding import find_model
from rlhf_core.reward import training
from rlhf_core.reward.examples import prepare_examples
from rlhf_core.reward.marking import DEPTH, FILLER, REPEATED, marking_loss, marks_of
from rlhf_core.reward.model import RewardModel, Scoring
from rlhf_core.reward.settings import RewardTraining
from rlhf_core.runtime.reporter import SILENT
from tests import tiny
from tests.core.reward.test_hardening import tournament


def marked(marks, column):
    return np.flatnonzero(marks[:, column]).tolist()


def reward_model(folder, architecture="bert", **hardware):
    network = tiny.classifier(architecture, num_hidden_layers=3)
    source = find_model(str(tiny.save(folder, network)))
    return RewardModel.from_base(source, Scoring("auto", 128), tiny.cpu(**hardware), seed=0)


def marked_examples(model, votes=None):
    examples = prepare_examples(model, votes or tournament(9, (1, 0)), RewardTraining(), 0, SILENT)
    return [example for example in examples if example.marks]


def test_both_copies_of_a_run_of_four_tokens_are_marked_and_shorter_runs_are_not():
    assert marked(marks_of((1, 2, 3, 4, 9, 1, 2, 3, 4), 0), REPEATED) == [0, 1, 2, 3, 5, 6, 7, 8]
    assert not marks_of((1, 2, 3, 9, 1, 2, 3, 8), 0).any()


def test_an_answer_that_quotes_its_prompt_does_not_repeat_itself():
    assert not marks_of((1, 2, 3, 4, 9, 1, 2, 3, 4), answer_start=5).any()


@pytest.mark.parametrize(
    ("padded", "filler"),
    [
        ((1, 5, 2, 3, 7, 8, 5), [4, 5]),  # after the answer
        ((1, 5, 7, 8, 2, 3, 5), [2, 3]),  # before it
        ((1, 5, 2, 3, 7, 3, 5), [4, 5]),  # it ends as the answer does
    ],
)
def test_the_filler_is_what_was_added(padded, filler):
    assert marked(marks_of(padded, 2, unpadded=(1, 5, 2, 3, 5)), FILLER) == filler


def test_only_an_encoder_in_a_tournament_gets_marks(tmp_path):
    encoder = reward_model(tmp_path / "encoder")
    assert len(marked_examples(encoder)) == 36  # and none in the further pass over the votes
    assert not marked_examples(encoder, tournament(8, (1, 0)))
    assert not marked_examples(reward_model(tmp_path / "decoder", "llama"))


def test_a_text_without_its_marked_filler_is_the_one_that_beats_it(tmp_path):
    checked = 0
    for example in marked_examples(reward_model(tmp_path), tournament(9, (1, 0), sentence="film is {}.")):
        assert not any(marks[:, FILLER].any() for marks in example.marks[:2])
        for pair in example.artefacts:
            is_filler = example.marks[pair.second][:, FILLER]
            if is_filler.any():
                assert tuple(np.array(example.sequences[pair.second])[~is_filler]) == example.sequences[pair.first]
                checked += 1
    assert checked > 36


@pytest.mark.parametrize("hardware", [{}, {"micro_batch_tokens": 4}, {"gradient_checkpointing": True}])
def test_the_gradient_is_that_of_reading_each_text_alone(tmp_path, hardware):
    model = reward_model(tmp_path, **hardware)
    network, settings = model.classifier.model, RewardTraining()
    examples = prepare_examples(model, tournament(9, (1, 0)), settings, 0, SILENT)
    batch = [examples[0], examples[-1], examples[20]]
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
        return sum(marking_loss(model.classifier.read_padded(e.sequences, DEPTH)[1], e.marks) for e in examples)

    before = loss()
    training.train_reward_model(model, tournament(9, (1, 0)), RewardTraining(learning_rate=0.003), 0, tmp_path)
    assert loss() < before / 2
