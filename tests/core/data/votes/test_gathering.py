"""No vote is lost or counted twice, whatever happens to the files that hold it."""

import csv
import os
import random
import shutil
from collections import Counter
from dataclasses import replace

import pytest

from rlhf_core.data.export import export_comparisons
from rlhf_core.data.parquet import read_comparisons, write_comparisons
from rlhf_core.data.records import Comparison, Response, Vote
from rlhf_core.data.settings import Exclusions
from rlhf_core.data.votes.gathering import VoteSet, gather
from rlhf_core.data.votes.renaming import Whereabouts
from rlhf_core.data.votes.withdrawal import still_counting, unmatched_names, without_withdrawn
from rlhf_core.errors import InputError
from rlhf_core.rounds.outputs import count_votes
from tests.core.data.reading import read, verdicts


def votes(numbers, voter=None):
    vote = Vote((0, 1), voter=voter, source="votes.csv")
    return [Comparison(f"q{n}", (Response(f"x{n}"), Response(f"y{n}")), (vote,)) for n in numbers]


def gathered(earlier, *parts, **whereabouts):
    return gather(earlier, parts, Whereabouts(**whereabouts)).comparisons


def cast_in(row):
    _, first, second, winner, person = row
    return Counter([(f"{first}>{second}" if winner == "a" else f"{second}>{first}", person.lower())])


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
        self.readings = {}  # what each address held in the last round
        self.dropped_rows = {}  # by address: the user's answer, for the next round, if they are asked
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
        first = max((int(row[0]) + 1 for row in self.rows[path]), default=0)
        for item in range(first, first + count):
            winner = "a" if self.random.random() < 0.85 else "b"
            self.rows[path].append((item, f"x{item}", f"y{item}", winner, person))
            self.truth += cast_in(self.rows[path][-1])
        self.write(path)

    def correct(self):
        path = self.random.choice(list(self.rows))
        rows = self.rows[path]
        for index in self.random.sample(range(len(rows)), self.random.choice([1, 5, len(rows)])):
            self.truth -= cast_in(rows[index])
            rows[index] = (*rows[index][:3], "b" if rows[index][3] == "a" else "a", rows[index][4])
            self.truth += cast_in(rows[index])
        self.write(path)

    def delete(self):
        path = self.random.choice(list(self.rows))
        for row in self.random.sample(self.rows[path], self.random.choice([1, 3])):
            self.rows[path].remove(row)
            self.truth -= cast_in(row)
        self.dropped_rows[str(path)] = "delete"
        self.listed = [path for path in self.listed if path in self.rows]  # an export in use would keep its copies
        self.write(path)

    def roll(self):
        """A rolling export drops its oldest rows, which still count."""
        path = self.random.choice(list(self.rows))
        del self.rows[path][:5]
        self.dropped_rows[str(path)] = "keep"
        self.cast(path, self.rows[path][0][4], 5)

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
        parts = [VoteSet(read(path).records, str(path)) for path in self.listed]
        whereabouts = Whereabouts(gone, self.exported, self.readings.get)
        try:
            result = gather(self.known, parts, whereabouts)
        except InputError as question:
            assert self.dropped_rows, question
            parts = [replace(part, dropped_rows=self.dropped_rows.get(part.address)) for part in parts]
            result = gather(self.known, parts, whereabouts)
        self.dropped_rows = {}
        self.readings |= {part.address: part.comparisons for part in parts}
        write_comparisons(self.folder / "stored.parquet", result.comparisons)
        self.known = read_comparisons(self.folder / "stored.parquet")

    def counted(self, comparisons):
        singles = [(replace(one, votes=(vote,)), vote) for one in comparisons for vote in one.votes]
        return Counter((verdicts([one])[0], (vote.voter or "").lower()) for one, vote in singles)


RARE_HISTORIES = {143, 234, 470, 717, 843}  # each caught a lost or miscounted vote that the first twenty do not


@pytest.mark.parametrize("seed", sorted({*range(int(os.environ.get("RLHF_HISTORIES", 20))), *RARE_HISTORIES}))
def test_over_random_histories_every_vote_counts_once(tmp_path, seed):
    history = History(tmp_path, seed)
    history.add()
    history.play_round()
    events = ["add", "grow", "rename", "copy", "rename_and_grow", "export_filter_and_import", "resume"]
    events += ["correct", "delete", "roll"]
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
    parts = VoteSet(votes(range(600)), "/ann/votes.csv"), VoteSet(votes(second), "/bo/votes.csv")
    first_round = gather([], parts, Whereabouts())
    assert count_votes(first_round.comparisons) == 900
    assert any("both count" in note for note in first_round.notes) == (second.stop == 600)
    assert not gather(first_round.comparisons, parts, Whereabouts()).changed


def test_repeats_within_a_file_all_count_and_a_grown_file_adds_only_what_is_new():
    before = gathered([], VoteSet(votes([1, 1]), "/votes.csv"))
    assert count_votes(gathered(before, VoteSet(votes([1, 1, 1, 2]), "/votes.csv"))) == 4


def test_a_ranking_that_comes_back_as_its_pairs_is_known(tmp_path):
    ranking = Comparison("q", tuple(Response(text, "policy:1") for text in "abc"), (Vote((0, 1, 2), "model", "judge"),))
    export_comparisons([ranking], tmp_path / "pairs.jsonl", "trl")
    again = VoteSet(read(tmp_path / "pairs.jsonl").records, "/pairs.jsonl")
    assert count_votes(gathered([ranking], again, exported=True)) == 1


def test_a_persons_vote_is_the_same_whichever_model_is_named_on_its_answers():
    (first,) = votes([1], "Zoë")
    (second,) = votes([1], "ZOE\N{COMBINING DIAERESIS}")
    second = replace(second, responses=tuple(replace(one, model="policy:1") for one in second.responses))
    assert count_votes(gathered([], VoteSet([first]), VoteSet([second]))) == 1


@pytest.mark.parametrize("address", ["/moved/votes.csv", "/renamed.csv"])
def test_votes_that_the_first_release_gathered_keep_their_count(address):
    assert count_votes(gathered(votes(range(30)), VoteSet(votes(range(32)), address))) == 32


def test_a_source_is_withdrawn_by_the_end_of_its_path_and_a_cleaned_copy_keeps_its_part():
    known = gathered([], VoteSet(votes(range(30)), "/ann/Votes.csv"), VoteSet(votes(range(50, 60)), "/bo/votes.csv"))
    assert count_votes(without_withdrawn(known, Exclusions(sources=("ANN/votes.csv",)))) == 10
    known = gathered(known, VoteSet(votes(range(20)), "/clean.csv"), exported=True)
    assert count_votes(without_withdrawn(known, Exclusions(sources=("ann/votes.csv",)), ["/clean.csv"])) == 30
    (warning,) = unmatched_names(known, Exclusions(sources=("otes.csv",)))
    assert "withdraws nothing" in warning


def test_a_file_in_a_folder_can_be_withdrawn_and_its_copy_is_not_read(tmp_path):
    for month, items in (("may", range(30)), ("june", range(20, 60))):
        (tmp_path / month).mkdir()
        rows = ["prompt,chosen,rejected", *(f"q{n},x{n},y{n}" for n in items)]
        (tmp_path / month / "votes.csv").write_text("\n".join(rows))
    known = gathered([], VoteSet(read(tmp_path).records, str(tmp_path)))
    shutil.copy(tmp_path / "may/votes.csv", tmp_path / "may/votes copy.csv")
    known = gathered(known, VoteSet(read(tmp_path).records, str(tmp_path)))
    assert count_votes(known) == 70
    assert count_votes(without_withdrawn(known, Exclusions(sources=("may/votes.csv",)), [str(tmp_path)])) == 40


def reread(before, now, **part):
    """Gather a file, and then the same file with other rows."""
    known = gathered([], VoteSet(before, "/votes.csv"))
    return gather(known, [VoteSet(now, "/votes.csv", **part)], Whereabouts(last_reading={"/votes.csv": before}.get))


def test_a_changed_file_says_how_many_votes_it_has_corrected_and_deleted():
    before = votes(range(30))
    now = [*before[:10], replace(before[10], votes=(Vote((1, 0), source="votes.csv"),)), *before[13:]]
    result = reread(before, now)
    assert verdicts(result.comparisons) == verdicts(now)
    assert result.notes == ["/votes.csv has changed: 1 vote(s) are corrected, and 2 deleted."]


@pytest.mark.parametrize(
    "order", [list, lambda rows: rows[::-1], lambda rows: random.Random(0).sample(rows, len(rows))]
)
def test_a_file_that_may_be_a_rolling_export_loses_nothing_unasked(order):
    before, now = order(votes(range(100))), order(votes(range(30, 130)))
    with pytest.raises(InputError, match=r"lost 30 of its 100 votes.*votes\.csv: keep.*`delete`"):
        reread(before, now)
    assert count_votes(reread(before, now, dropped_rows="keep").comparisons) == 130
    assert count_votes(reread(before, now, dropped_rows="delete").comparisons) == 100


def test_a_file_that_loses_its_earliest_dates_or_many_last_rows_is_asked_about():
    days = [replace(one, extra={"day": f"2026-03-{(7 * n + 3) % 20 + 1:02}"}) for n, one in enumerate(votes(range(60)))]
    for now in ([one for one in days if one.extra["day"] > "2026-03-01"], days[:45]):
        with pytest.raises(InputError, match="may be its oldest"):
            reread(days, now)
    assert count_votes(reread(days, [one for one in days if one.extra["day"] != "2026-03-09"]).comparisons) == 57


def test_a_deleted_vote_stays_while_another_file_in_use_holds_it_and_the_run_says_so():
    before = votes(range(30), "Ann")
    copy = VoteSet(before[10:20], "/export.csv")
    known = gathered([], VoteSet(before, "/votes.csv"), copy)
    whereabouts = Whereabouts(last_reading={"/votes.csv": before, "/export.csv": copy.comparisons}.get)
    result = gather(known, [VoteSet([*before[:19], *before[21:]], "/votes.csv"), copy], whereabouts)
    assert count_votes(result.comparisons) == 29
    assert "1 deleted" in result.notes[0] and "1 vote(s) that it has lost stay" in result.notes[1]


def test_the_anchor_set_loses_the_votes_that_no_longer_count():
    first_round = [*votes(range(10), "Ann"), *votes(range(10, 20), "Bo"), *votes(range(20, 30))]
    now = [*votes(range(10), "Ann"), *votes(range(20, 25), "Cy"), *votes(range(40, 50))]
    assert verdicts(still_counting(first_round, now)) == verdicts(votes([*range(10), *range(20, 25)]))
