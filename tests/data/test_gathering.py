"""No vote is lost or counted twice, whatever happens to the files that hold it."""

import csv
import random
import shutil
from collections import Counter
from dataclasses import replace

import pytest

from rlhf_core.data.export import export_comparisons
from rlhf_core.data.gathering import Part, gather
from rlhf_core.data.parquet import read_comparisons, write_comparisons
from rlhf_core.data.records import Comparison, Response, Vote
from rlhf_core.data.renaming import Whereabouts
from rlhf_core.data.settings import Exclusions
from rlhf_core.data.withdrawal import unmatched_names, without_withdrawn
from rlhf_core.stages.records import count_votes
from tests.data.reading import read, verdicts


def votes(numbers, voter=None):
    return [Comparison(f"q{n}", (Response(f"x{n}"), Response(f"y{n}")), (Vote((0, 1), voter=voter),)) for n in numbers]


def gathered(earlier, *parts, **whereabouts):
    return gather(earlier, parts, Whereabouts(**whereabouts)).comparisons


class History:
    """Files on disk, the list of those in use, and what the rounds have gathered. `truth` is what was really cast."""

    def __init__(self, folder, seed):
        self.folder = folder
        self.random = random.Random(seed)
        self.listed = []
        self.rows = {}  # of each person's file, by its path
        self.truth = Counter()
        self.known = []
        self.exported = False
        self.names = iter(range(10**6))

    def new_path(self, suffix=".csv"):
        folder = self.folder / str(next(self.names))
        folder.mkdir()
        return folder / f"{self.random.choice(['votes', 'votes', folder.name])}{suffix}"

    def write(self, path):
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(
                [("prompt", "response_a", "response_b", "winner", "annotator"), *self.rows[path]]
            )

    def cast(self, path, person, count):
        """People judge overlapping items, and agree about three times in four."""
        unjudged = sorted({f"{n}" for n in range(200)} - {row[0] for row in self.rows[path]}, key=int)
        for item in unjudged[:count]:
            winner = "a" if self.random.random() < 0.85 else "b"
            self.rows[path].append((item, f"x{item}", f"y{item}", winner, person))
            self.truth[f"x{item}>y{item}" if winner == "a" else f"y{item}>x{item}", person.lower()] += 1
        self.write(path)

    def add(self):
        path = self.new_path()
        self.rows[path] = []
        self.cast(path, self.random.choice(["", f"Person {path.parent.name}"]), 60)
        self.listed.append(path)

    def grow(self):
        path = self.random.choice(list(self.rows))
        self.cast(path, self.rows[path][0][4].swapcase(), 5)

    def move(self, how):
        old = self.random.choice(list(self.rows))
        new = self.new_path()
        how(old, new)
        self.rows[new] = self.rows.pop(old)
        self.listed[self.listed.index(old)] = new

    def rename(self):
        self.move(shutil.move)

    def copy(self):
        self.move(shutil.copy)

    def rename_and_grow(self):
        self.rename()
        path = list(self.rows)[-1]
        self.cast(path, self.rows[path][0][4], 5)

    def export_filter_and_import(self):
        form, suffix = self.random.choice([("csv", ".csv"), ("trl", ".jsonl")])
        path = self.new_path(suffix)
        export_comparisons(self.known, path, form)
        first, *others = path.read_text().splitlines(keepends=True)
        path.write_text("".join([first, *(line for line in others if self.random.random() < 0.7)]))
        self.exported = True
        self.listed.append(path)

    def resume(self):
        """The same round again, with nothing changed."""

    def play_round(self):
        origins = {origin for comparison in self.known for vote in comparison.votes for origin in vote.origins}
        gone = frozenset(origin for origin in origins if not (self.folder / origin).exists())
        parts = [Part(read(path).records, str(path)) for path in self.listed]
        result = gather(self.known, parts, Whereabouts(gone, self.exported))
        write_comparisons(self.folder / "stored.parquet", result.comparisons)
        self.known = read_comparisons(self.folder / "stored.parquet")

    def counted(self, comparisons):
        singles = [(replace(one, votes=(vote,)), vote) for one in comparisons for vote in one.votes]
        return Counter((verdicts([one])[0], (vote.voter or "").lower()) for one, vote in singles)


@pytest.mark.parametrize("seed", range(12))
def test_over_random_histories_every_vote_counts_once(tmp_path, seed):
    history = History(tmp_path, seed)
    history.add()
    history.play_round()
    events = ["add", "grow", "rename", "copy", "rename_and_grow", "export_filter_and_import", "resume"]
    for event in history.random.choices(events, k=10):
        getattr(history, event)()
        history.play_round()
        assert history.counted(history.known) == history.truth, event

        person = history.random.choice(sorted({person for _, person in history.truth}))
        others = Counter({vote: count for vote, count in history.truth.items() if vote[1] != person})
        if person and others:
            kept = without_withdrawn(history.known, Exclusions(annotators=(person.upper(),)))
            assert history.counted(kept) == others


@pytest.mark.parametrize("second", [range(300, 600), range(450, 750)])
def test_two_files_with_one_name_are_two_sources_even_if_they_agree(second):
    parts = Part(votes(range(600)), "/ann/votes.csv"), Part(votes(second), "/bo/votes.csv")
    first_round = gather([], parts, Whereabouts())
    assert count_votes(first_round.comparisons) == 900
    assert any("both count" in note for note in first_round.notes) == (second.stop == 600)
    assert not gather(first_round.comparisons, parts, Whereabouts()).changed


def test_repeats_within_a_file_all_count_and_a_grown_file_adds_only_what_is_new():
    before = gathered([], Part(votes([1, 1]), "/votes.csv"))
    assert count_votes(gathered(before, Part(votes([1, 1, 1, 2]), "/votes.csv"))) == 4


def test_a_ranking_that_comes_back_as_its_pairs_is_known(tmp_path):
    ranking = Comparison("q", tuple(Response(text, "policy:1") for text in "abc"), (Vote((0, 1, 2), "model", "judge"),))
    export_comparisons([ranking], tmp_path / "pairs.jsonl", "trl")
    again = Part(read(tmp_path / "pairs.jsonl").records, "/pairs.jsonl")
    assert count_votes(gathered([ranking], again, exported=True)) == 1


def test_a_persons_vote_is_the_same_whichever_model_is_named_on_its_answers():
    (first,) = votes([1], "Zoë")
    (second,) = votes([1], "ZOE\N{COMBINING DIAERESIS}")
    second = replace(second, responses=tuple(replace(one, model="policy:1") for one in second.responses))
    assert count_votes(gathered([], Part([first]), Part([second]))) == 1


@pytest.mark.parametrize("address", ["/moved/votes.csv", "/renamed.csv"])
def test_votes_that_the_first_release_gathered_keep_their_count(address):
    stored = [replace(one, votes=(replace(one.votes[0], source="votes.csv"),)) for one in votes(range(30))]
    assert count_votes(gathered(stored, Part(votes(range(32)), address))) == 32


def test_a_source_is_withdrawn_by_the_end_of_its_path_and_a_cleaned_copy_keeps_its_part():
    known = gathered([], Part(votes(range(30)), "/ann/Votes.csv"), Part(votes(range(50, 60)), "/bo/votes.csv"))
    assert count_votes(without_withdrawn(known, Exclusions(sources=("ANN/votes.csv",)))) == 10
    known = gathered(known, Part(votes(range(20)), "/clean.csv"), exported=True)
    assert count_votes(without_withdrawn(known, Exclusions(sources=("ann/votes.csv",)), ["/clean.csv"])) == 30
    (warning,) = unmatched_names(known, Exclusions(sources=("otes.csv",)))
    assert "withdraws nothing" in warning


def test_a_file_in_a_folder_can_be_withdrawn_and_its_copy_is_not_read(tmp_path):
    for month, items in (("may", range(30)), ("june", range(20, 60))):
        (tmp_path / month).mkdir()
        rows = ["prompt,chosen,rejected", *(f"q{n},x{n},y{n}" for n in items)]
        (tmp_path / month / "votes.csv").write_text("\n".join(rows))
    known = gathered([], Part(read(tmp_path).records, str(tmp_path)))
    shutil.copy(tmp_path / "may/votes.csv", tmp_path / "may/votes copy.csv")
    known = gathered(known, Part(read(tmp_path).records, str(tmp_path)))
    assert count_votes(known) == 70
    assert count_votes(without_withdrawn(known, Exclusions(sources=("may/votes.csv",)), [str(tmp_path)])) == 40
