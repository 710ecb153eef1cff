import json

from rlhf_core.data.preferences import read_preferences
from rlhf_core.data.settings import PreferenceSource


def read(path, **options):
    return read_preferences(PreferenceSource(source=str(path), **options))


def read_rows(tmp_path, *rows, **options):
    (path := tmp_path / "rows.jsonl").write_text("\n".join(r if isinstance(r, str) else json.dumps(r) for r in rows))
    return read(path, **options)


def verdicts(comparisons):
    """`winner>loser` or `a=b`, for each pair of each vote."""
    spelled = []
    for comparison in comparisons:
        for vote in comparison.votes:
            for i, j, point in vote.points():
                a, b = comparison.texts[i], comparison.texts[j]
                spelled.append("=".join(sorted((a, b))) if point == 0.5 else f"{a}>{b}" if point else f"{b}>{a}")
    return sorted(spelled)
