"""Files as people save them read the same as clean ones."""

import csv
import gzip
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rlhf_core.data.prompts import read_prompts
from rlhf_core.data.rows import MAX_ROW_CHARACTERS
from rlhf_core.data.settings import PromptSettings
from rlhf_core.errors import InputError
from tests.core.data.reading import read, verdicts

HEADER = ["prompt", "response_a", "response_b", "winner"]
ROWS = [
    ["Café; or tea, then?", "None", "NA", "a"],
    ["Bond", "007", "true", "b"],
    ['Say "hi"\non two lines', " =1+1", "", "tie"],
    ["Sum", "=SUM(A1)", "1e5", "a"],
]
DICTS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
UNTIDY = [
    ["Votes, week 3"],
    [],
    [" Prompt", "Response A ", "responseB", "WINNER"],
    ROWS[0],
    ["", "", "", ""],
    *ROWS[1:],
    [],
]


def table(rows=(HEADER, *ROWS), encoding="utf-8", **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue().encode(encoding)


def workbook(rows=(HEADER, *ROWS), change=lambda book: None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    change(book)
    book.save(file := io.BytesIO())
    return file.getvalue()


def typed_as_excel_would(book):
    book.active["B3"], book.active["B3"].number_format = 7, "000"
    book.create_sheet("Notes", 0)["A1"] = "Collected in May"


def lines(ending="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + ending for row in DICTS)


def parquet():
    pq.write_table(pa.Table.from_pylist(DICTS), file := io.BytesIO())
    return file.getvalue()


VARIANTS = {
    "plain.csv": table,
    "semicolons.csv": lambda: table(delimiter=";"),
    "tabs.tsv": lambda: table(delimiter="\t", lineterminator="\n"),
    "unicode.txt": lambda: table(encoding="utf-16", delimiter="\t"),
    "bom.CSV": lambda: table(encoding="utf-8-sig", quoting=csv.QUOTE_ALL),
    "windows.csv": lambda: table(encoding="cp1252"),
    "unmarked.csv": lambda: table(encoding="utf-16-le"),
    "hint.csv": lambda: b"sep=;\r\n" + table(delimiter=";"),
    "untidy.csv": lambda: table(UNTIDY, delimiter=";"),
    "zipped.csv.gz": lambda: gzip.compress(table()),
    "plain.xlsx": workbook,
    "untidy.xlsx": lambda: workbook(UNTIDY),
    "typed.xlsx": lambda: workbook(change=typed_as_excel_would),
    "plain.jsonl": lambda: lines().encode(),
    "windows.jsonl": lambda: lines("\r\n\r\n").encode("utf-8-sig"),
    "wide.jsonl": lambda: lines().encode("utf-16"),
    "lines.json": lambda: lines().encode(),
    "array.jsonl": lambda: json.dumps(DICTS).encode(),
    "pretty.json": lambda: json.dumps(DICTS, indent=2).encode(),
    "pretty.jsonl": lambda: "\n".join(json.dumps(row, indent=2) for row in DICTS).encode(),
    "wrapped.json": lambda: json.dumps({"data": DICTS}).encode(),
    "plain.parquet": parquet,
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_agree(tmp_path, name):
    (tmp_path / name).write_bytes(VARIANTS[name]())
    reading = read(tmp_path / name)
    assert [[c.prompt, *c.texts] for c in reading.records] == [row[:3] for row in ROWS]
    assert [c.votes[0].ranks for c in reading.records] == [(0, 1), (1, 0), (0, 0), (0, 1)]
    assert not reading.skipped


def test_an_array_holds_whatever_python_writes_and_its_bad_rows_are_named(tmp_path):
    unusual = DICTS[0] | {"prompt": "tab\there", "weight": float("inf"), "id": 10**30}
    half_an_emoji = DICTS[0] | {"prompt": "cut \ud83d"}
    path = tmp_path / "a.json"
    path.write_text(json.dumps([unusual, half_an_emoji, {"x": True}], indent=1).replace("\\t", "\t"))
    reading = read(path)
    assert [(c.prompt, c.extra) for c in reading.records] == [("tab\there", {"weight": float("inf"), "id": 10**30})]
    assert [row.place for row in reading.skipped] == ["row 2", "row 3"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("text", ["Größe", "It\u2019s “fine”…", "cost £5 or €6", "naïve ½ ±3°", "não é ação"])
@pytest.mark.parametrize("plain_rows", [0, 300])
def test_a_few_accents_are_read_rightly_however_late_they_come(tmp_path, encoding, text, plain_rows):
    filler = [["what is it " * 100, "good", "bad", "a"]] * plain_rows
    path = tmp_path / "a.csv"
    path.write_bytes(table([HEADER, *filler, [text, "x", "y", "a"]], encoding))
    reading = read(path)
    assert reading.records[-1].prompt == text
    assert any("read as cp1252" in note for note in reading.notes) == (encoding == "cp1252")


def test_a_folder_is_read_whole_and_names_the_file_of_a_bad_row(tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "a.csv").write_bytes(table([HEADER, ROWS[2], ["short"]]))
    (tmp_path / "deep/b.jsonl").write_text(lines())
    (tmp_path / "~$a.xlsx").write_text("a lock file")
    reading = read(tmp_path)
    assert (len(verdicts(reading.records)), [row.place for row in reading.skipped]) == (5, ["a.csv, line 4"])


@pytest.mark.parametrize(
    ("encoding", "row"),
    [
        ("cp1253", ["Πώς αλλάζω τον κωδικό μου", "Ανοίξτε τις ρυθμίσεις", "Δεν ξέρω"]),
        ("cp1251", ["Как дела сегодня", "хорошо", "плохо"]),
        ("gb18030", ["明天北京的天气怎么样", "天气很好", "不知道"]),
        ("cp932", ["明日の東京の天気はどうですか", "晴れです", "知りません"]),
        ("cp949", ["내일 서울 날씨는 어떻습니까", "맑습니다", "모릅니다"]),
    ],
)
def test_other_scripts_read_rightly_as_excel_saves_them(tmp_path, encoding, row):
    (path := tmp_path / "a.csv").write_bytes(table([HEADER, [*row, "a"]], encoding))
    assert [[one.prompt, *one.texts] for one in read(path).records] == [row]


@pytest.mark.parametrize("other_rows", [[], [["a long prompt " * 50, "x", "y", "a"]]])
def test_control_characters_are_read_and_raise_no_false_alarm(tmp_path, other_rows):
    coloured = ["\x1b[32mOK\x1b[0m", "x", "y", "a"]
    path = tmp_path / "a.csv"
    path.write_bytes(table([HEADER, coloured, *other_rows]))
    reading = read(path)
    assert reading.records[0].prompt == coloured[0]
    assert [note for note in reading.notes if "UTF-8" in note] == []


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", lambda: b"", "It is empty"),
        ("a.csv", lambda: table().replace(b"Bond", b"B\xffnd"), "is damaged, or is not in utf-8: after .*B'"),
        ("a.json", lambda: b'[\n{"prompt": "p", "chosen": "x", "rejected": "y"},\n]', "not valid JSON"),
        ("a.csv", lambda: table() + b'p,"open,b,a\n', "line 7 has a stray or unclosed quote"),
        ("a.csv", lambda: table([[*HEADER, "Winner"]]), "two columns"),
        ("a.csv", lambda: table([HEADER]) + b'"' + b"x\n" * MAX_ROW_CHARACTERS, "line 2: a row is longer"),
        ("a.jsonl.gz", lambda: gzip.compress(b'{"a": "' + b"x" * 2 * MAX_ROW_CHARACTERS, 1), "a row is longer"),
        ("a.json", lambda: b'[{"a": "' + b"x" * MAX_ROW_CHARACTERS + b'"}]', "row 1: a row is longer"),
        ("a.json", lambda: b'[{},\n{"a": "' + b"x" * 99, r"line 2 is not valid JSON \(Unterminated string"),
        ("a.json", lambda: json.dumps({"train": DICTS, "test": DICTS}).encode(), "several lists of rows"),
        ("a.json", lambda: b"[" * 100_000, "nested more than 64"),
        (
            "a.jsonl",
            lambda: (json.dumps(DICTS[0])[:-1] + ', "x": ' + "[" * 70 + "]" * 70 + "}").encode(),
            "nested more",
        ),
        ("a.json", lambda: json.dumps(DICTS, indent=1).encode()[:-1], "not valid JSON"),
        ("a.csv.gz", lambda: gzip.compress(table())[:-9], "cannot be read"),
        ("a.xlsx", lambda: b"not a workbook", "cannot be read"),
        ("a.xlsx", lambda: workbook(change=lambda book: book.copy_worksheet(book.active)), "--sheet"),
        ("a.parquet", lambda: b"PAR1", "cannot be read"),
        ("a.xls", lambda: b"", "no known type"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content())
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_a_hub_data_set(tmp_path, monkeypatch):
    """With the Hub's answer played by the real `datasets` loader on a local file."""
    import datasets

    (tmp_path / "rows.jsonl").write_text(lines())
    load, asked = datasets.load_dataset, []

    def from_hub(*name, data_dir, split):
        asked.append((*name, data_dir, split))
        return load("json", data_files=str(tmp_path / "rows.jsonl"), split="train", cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets, "load_dataset", from_hub)
    assert len(read("someone/votes", subset="en", data_dir="helpful", split="test").records) == 4
    assert read_prompts(PromptSettings(source="someone/votes", column="response_a")).records[1].prompt == "007"
    assert asked == [("someone/votes", "en", "helpful", "test"), ("someone/votes", None, None, "train")]
