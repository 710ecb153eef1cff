import random
import subprocess
import sys
from statistics import fmean

import datasets
import pandas as pd
import pytest

import rlhf_core as rlhf
from tests import tiny

PROMPTS = tiny.prompts(300)
QUICK = {"steps": 6, "batch_size": 16, "max_new_tokens": 6, "learning_rate": 0.003}


def likes_good(prompts, responses):
    return [text.split().count("good") - text.split().count("bad") for text in responses]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("base"), tiny.model(initializer_range=0.05))


@pytest.fixture(scope="module")
def votes():
    """The winner is the loser with "good" in place of two of its words."""
    draw = random.Random(0)
    rows = []
    for prompt in PROMPTS[:200]:
        loser = draw.choices(tiny.WORDS[1:], k=6)
        winner = list(loser)
        for place in draw.sample(range(6), 2):
            winner[place] = "good"
        rows.append({"prompt": prompt, "chosen": " " + " ".join(winner), "rejected": " " + " ".join(loser)})
    return pd.DataFrame(rows)


@pytest.fixture(scope="module")
def reward(base, votes, tmp_path_factory):
    return rlhf.train_reward(
        votes, model=base, output=tmp_path_factory.mktemp("rm"), learning_rate=0.003, batch_size=8, epochs=3
    )


def test_a_path_a_dataframe_and_a_dataset_give_the_same_votes(votes, tmp_path):
    votes.to_parquet(tmp_path / "votes.parquet")
    tables = [tmp_path / "votes.parquet", votes, datasets.Dataset.from_pandas(votes)]
    frames = [rlhf.read_preferences(table).to_pandas() for table in tables]
    assert len(frames[0]) == 200
    assert all(frame.equals(frames[0]) for frame in frames)


def test_a_reward_learns_the_votes_and_scores_the_same_after_loading(reward):
    good, bad = reward.score(["the film is", "the film is"], [" good", " bad"])
    assert good > bad
    assert reward.accuracy > 0.8
    assert f"Accuracy {reward.accuracy:.1%}" in repr(reward)
    assert rlhf.load_reward(reward.settings.model).score(["the film is"], [" good"]) == pytest.approx([good], abs=1e-5)


def test_a_policy_trained_on_the_reward_beats_its_start(base, votes, tmp_path, tmp_path_factory):
    # These answers are random words, so hardening's scrambled and repeated ones would only be noise.
    training = {"harden": False, "learning_rate": 0.003, "batch_size": 8, "epochs": 3}
    reward = rlhf.train_reward(votes, model=base, output=tmp_path_factory.mktemp("plain"), **training)
    serving = {"temperature": 1, "max_new_tokens": 6}
    options = QUICK | {"steps": 12, "algorithm": "rloo", "serving": serving, "gate": {"enabled": False}}
    policy = rlhf.train_policy(base, prompts=PROMPTS[:200], reward=reward, output=tmp_path / "tuned", **options)
    assert list(policy.metrics["step"]) == list(range(1, 13))
    assert [path.name for path in tmp_path.iterdir()] == ["tuned"]
    result = rlhf.compare([policy, rlhf.load_policy(base)], prompts=PROMPTS[200:], judge=likes_good, serving=serving)
    pair = result.pairs[result.pairs["policy"] == str(tmp_path / "tuned")].iloc[0]
    assert pair["low"] > 0.5
    assert result.ratings["policy"][0] == str(tmp_path / "tuned")


def test_a_function_is_a_reward_and_a_second_call_replaces_the_first_result(base, tmp_path):
    def train(function):
        prompts = pd.DataFrame({"prompt": PROMPTS[:50]})
        policy = rlhf.train_policy(base, prompts=prompts, reward=function, output=tmp_path / "tuned", **QUICK)
        return fmean(likes_good([], policy.generate(PROMPTS[200:])))

    def likes_bad(prompts, responses):
        return [-score for score in likes_good(prompts, responses)]

    assert train(likes_good) > 0.2
    assert train(likes_bad) < -0.2


@pytest.mark.parametrize("name", ["results.json", "vocab.txt", "member-1/config.json"])
def test_a_second_call_deletes_no_file_that_the_user_put_in_the_output(base, tmp_path, name):
    options = {"prompts": PROMPTS[:20], "reward": likes_good, "output": tmp_path / "tuned", **QUICK, "steps": 1}
    rlhf.train_policy(base, **options)
    (mine := tmp_path / "tuned" / name).parent.mkdir(exist_ok=True)
    mine.write_text("{}")
    with pytest.raises(rlhf.InputError, match=f"other files, such as {mine.name}"):
        rlhf.train_policy(base, **options)
    assert mine.read_text() == "{}"


def test_a_reward_sees_every_row_that_shares_a_prompt(base, tmp_path):
    seen = set()

    def reward(completions, task, **_):
        seen.update(task)
        return likes_good([], completions)

    rows = [{"prompt": prompt, "task": f"{prompt} {number}"} for prompt in PROMPTS[:4] for number in range(10)]
    rlhf.train_policy(base, prompts=rows, reward=reward, output=tmp_path / "tuned", **QUICK | {"steps": 10})
    assert len(seen) == 40


def test_a_huge_score_is_blamed_on_its_judge(base, tmp_path):
    def huge(prompts, responses):
        return [1e20] * len(responses)

    with pytest.raises(rlhf.InputError, match=r"huge returned 1e\+20 .* too large a score"):
        rlhf.train_policy(base, prompts=PROMPTS[:20], reward=huge, output=tmp_path / "tuned", **QUICK)


def test_dpo_takes_preferences(base, votes, tmp_path):
    policy = rlhf.train_policy(base, preferences=votes, output=tmp_path / "dpo", algorithm="dpo", **QUICK)
    assert policy.metrics["policy/loss"].iloc[-1] < 0.9 * policy.metrics["policy/loss"].iloc[0]


def test_an_ensemble_is_saved_whole(base, votes, tmp_path):
    reward = rlhf.train_reward(votes[:60], model=base, output=tmp_path / "rm", ensemble=2, batch_size=16, harden=False)
    assert sorted(path.name for path in (tmp_path / "rm").glob("member-*")) == ["member-1", "member-2"]
    assert len(reward.score(["a"], [" good"])) == 1


def test_answers_line_up_with_their_prompts(base):
    policy = rlhf.load_policy(base)
    prompts = ["the film", [{"role": "user", "content": "a book"}], "the film"]
    answers = policy.generate(prompts, max_new_tokens=4)
    assert len(answers) == 3
    assert all(len(answer.split()) <= 4 for answer in answers)
    assert answers == policy.generate(prompts, max_new_tokens=4)
    with pytest.raises(rlhf.InputError, match="Every prompt must be readable"):
        policy.generate(["the film", None, "a book"])


def test_bad_arguments_are_named_and_other_files_are_left_alone(base, votes, reward, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(rlhf.InputError, match="already holds other files"):
        rlhf.train_reward(votes, model=base, output=tmp_path)
    with pytest.raises(rlhf.InputError, match="a model that this call reads"):
        rlhf.train_policy(base, prompts=PROMPTS, reward=reward, output=reward.settings.model)
    with pytest.raises(rlhf.InputError, match="Did you mean 'epochs'"):
        rlhf.train_reward(votes, model=base, output=tmp_path / "rm", epoch=2)
    with pytest.raises(rlhf.InputError, match="needs `prompts` and `reward`"):
        rlhf.train_policy(base, prompts=PROMPTS, output=tmp_path / "tuned")
    with pytest.raises(rlhf.InputError, match=r"2 prompt\(s\) and 1 response"):
        reward.score(["a", "the"], [" good"])
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


def test_users_text_stays_text_in_a_notebook():
    html = rlhf.read_preferences([{"prompt": "<script>", "chosen": "a", "rejected": "b"}])._repr_html_()
    assert "&lt;script&gt;" in html
    assert "<script>" not in html


def test_importing_the_package_loads_no_torch():
    subprocess.run([sys.executable, "-c", "import sys, rlhf_core; assert 'torch' not in sys.modules"], check=True)
