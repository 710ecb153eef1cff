"""Public data sets, read to their published counts."""

import pytest

from rlhf_core.data.description import describe
from rlhf_core.data.votes.identity import merge_repeats
from tests.core.data.reading import read

COUNTS = {
    "hh_helpful/pairs.jsonl": {
        "pairs": 1987,
        "identical": 2,
        "empty": 3,
        "longer_wins": pytest.approx(0.60, abs=0.005),
    },
    "convarg/train.parquet": {"pairs": 5864},
    "convarg/test.parquet": {"pairs": 2806, "longer_wins": pytest.approx(0.797, abs=0.0005)},
    # Of its 8,996 rows, 327 hold the same two answers as an earlier one.
    "convarg/votes.parquet": {"comparisons": 8996 - 327, "pairs": 33937, "ties": 10942},
    "llmbar/rewardbench_rows.jsonl": {"pairs": 419, "longer_wins": (56 + 16 + 12 + 21 + 8) / 419},
    "llmbar/gpt4_natural_both_orders.json": {"pairs": 100},
    "mt_bench/human.parquet": {"votes": 1751, "ties": 417},
    "mt_bench/gpt4.parquet": {"votes": 1240},
    "oasst_zh/rankings.json": {"votes": 775, "pairs": 1809},
    "formats/openai_dpo.jsonl": {"pairs": 284},
    "formats/sharegpt_dpo.json": {"pairs": 300},
}


@pytest.mark.parametrize("name", COUNTS)
def test_counts(reference_data, name):
    reading = read(reference_data / name)
    found = vars(describe(reading.records))
    assert {key: found[key] for key in COUNTS[name]} == COUNTS[name]
    assert reading.skipped == []


def test_people_and_gpt4_agree_on_mt_bench_as_published(reference_data):
    both = merge_repeats(
        c for name in ("human", "gpt4") for c in read(reference_data / f"mt_bench/{name}.parquet").records
    )
    assert describe(both).annotators["gpt4_pair"].agreement == pytest.approx(0.856, abs=0.005)
