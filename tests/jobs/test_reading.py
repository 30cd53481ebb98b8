import csv
import datetime
import decimal
import gzip
import io
import json
import tracemalloc

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast import InvalidInputError
from outlast.jobs import dataset
from outlast.jobs.columns.fields import sampling_of
from outlast.jobs.dataset import Dataset
from outlast.jobs.options import BatchOptions
from outlast.jobs.readers import json_rows, text_file
from outlast.jobs.readers.row import Row

ROWS = [{"id": "007", "prompt": 'Say "é", twice'}, {"id": "8", "prompt": "one\u2028two; three"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TABLE = 'id,prompt\n007,"Say ""é"", twice"\n8,one\u2028two; three\n'
TSV = 'id\tprompt\r\n007\t"Say ""é"", twice"\r\n8\tone\u2028two; three\r\n'


@pytest.fixture
def read(tmp_path):
    def rows(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        found = Dataset(tmp_path / name, BatchOptions(**options))
        listed = list(found.rows())
        assert found.size == len(listed)
        return listed

    return rows


def columns(rows):
    return [row.problem or row.columns for row in rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("a.JSONL", "\ufeff" + LINES.replace("\n", "\r\n\r\n")),
        ("a.jsonl", LINES.replace("\n", "\r").rstrip()),
        ("a.jsonl", LINES.replace("\n", "\n\ufeff")),
        ("a.json", LINES),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.json", "\ufeff\n" + json.dumps(ROWS, indent=2, ensure_ascii=False).replace("\n", "\r\n")),
        ("a.json", json.dumps(ROWS)[:-1] + ",\n]\n"),
        ("a.csv", TABLE),
        ("a.csv", "\ufeff" + TABLE.replace("\n", "\r\n\r\n,\r\n")),
        ("a.csv", "Questions, third prompt set\n,\n\n" + TABLE),
        ("a.csv", TABLE.replace("\n", ",,\n")),
        ("a.csv", TABLE.replace("\n8", "\nid,prompt\n8")),
        ("a.csv", 'id, prompt\n007, "Say ""é"", twice"\n8, one\u2028two; three'),
        ("a.csv", 'sep=;\n"id";"prompt"\n007;"Say ""é"", twice"\n8;"one\u2028two; three"\n'),
        ("a.tsv", 'id\tprompt\n007\tSay "é", twice\n8\tone\u2028two; three\n'),
        ("a.txt", TSV),
        ("a.txt", TABLE),
        ("a.txt", f"# Exported today\n{TSV}"),
        ("a.txt", TSV.encode("utf-16")),
        ("a.txt", f"Third set\t\r\n\t\r\n{TSV}".encode("utf-16")),
        ("a.jsonl", LINES.encode("utf-16")),
        ("a.JSONL.GZ", b"".join(gzip.compress(line, mtime=0) for line in LINES.encode().splitlines(True))),
        ("a.txt.gz", gzip.compress(TSV.encode("utf-16"), mtime=0)),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(read, name, content):
    assert columns(read(name, content)) == ROWS


@pytest.mark.parametrize("encoding", ["cp1252", "gb18030"])
def test_another_encoding_is_named_and_never_guessed(read, encoding):
    table = "prompt\né\n".encode(encoding)
    assert columns(read("a.csv", table, encoding=encoding)) == [{"prompt": "é"}]
    with pytest.raises(InvalidInputError, match="--encoding"):
        read("a.csv", table)


def test_a_header_keeps_its_spelling_and_is_found_in_any(read):
    [row] = read("a.csv", 'ID; Prompt ;Max Tokens;temperature;TOP-P\n1;"two\r\nlines";12;0,5;\n')
    assert list(row.columns) == ["ID", " Prompt ", "Max Tokens", "temperature", "TOP-P"]
    assert (row.get("prompt"), sampling_of(row)) == ("two\r\nlines", {"max_tokens": 12, "temperature": 0.5})


def test_one_column_and_plain_text_keep_their_commas(read):
    expected = [{"prompt": "Hello, world; yes"}, {"prompt": "007"}]
    assert columns(read("a.csv", 'prompt\nHello, world; yes\n"007"\n')) == expected
    assert columns(read("a.txt", "\ufeffHello, world; yes\r\n \r\n007")) == expected


@pytest.mark.parametrize(
    ("name", "content", "line", "cause"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "b\n{"prompt": "c"}', 3, "not valid JSON"),
        ("a.jsonl", '{"prompt": "a"}\n' + "[" * 10**5 + '\n{"prompt": "c"}', 2, "cannot be read"),
        ("a.jsonl", '{"prompt": "a"}\n"b"\n{"prompt": "c"}', 2, "not a JSON object"),
        ("a.json", '[{"prompt": "a"},\n\n {"prompt":\n oops},\n{"prompt": "c"}]', 3, "not valid JSON"),
        ("a.csv", 'id,prompt\n1,"a\na"\n2,b,b\n3,c', 4, "3 cells and the header 2"),
        ("a.csv", 'id,prompt\n1,a\n2,"b" he said\n3,c', 3, "quotes are wrong"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_row_has_its_line_and_costs_no_other(read, name, content, line, cause):
    first, bad, last = read(name, content)
    assert (first.problem, bad.place, last.columns["prompt"]) == (None, f"Line {line}", "c")
    assert cause in bad.problem


def test_a_list_on_the_first_of_many_lines_is_one_bad_row(read):
    assert columns(read("a.jsonl", "[1]\n" + LINES)) == ["The row is not a JSON object.", *ROWS]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", LINES.encode() * 500 + b'{"prompt": "\xe9"}', "at line 1001.*--encoding"),
        ("a.json", json.dumps(ROWS)[:-1], "cut short"),
        ("a.json", json.dumps(ROWS, indent=1) * 2, "after its JSON array"),
        ("a.json", '[\n{"prompt": "a},\n{"prompt": "b"}]', "string at line 2"),
        ("a.json", json.dumps({"data": ROWS}, indent=1), "span lines"),
        ("a.jsonl", '{"question": "a"}', "'question'.*--prompt-column"),
        ("a.csv", "id,question\n1,a", "id,question.*--prompt-column"),
        ("a.csv", 'id,prompt\n1,"a\n2,b\n3,c', "quote at line 2"),
        ("a.csv", "Prompt\nid,prompt\n1,a", "line 1 or at line 2"),
        ("a.csv", "id,prompt,id\n1,a,2", "two columns named 'id'"),
        ("a.csv", "Prompt,\nid,instruction\n1,a", "line 1 or at line 2"),
        ("a.tsv", 'prompt\n"Hello\nb\n15"', "quote at line 2.*--no-quoted-cells"),
        ("a.tsv", 'id\tprompt\tnote\n1\t"Hello\tx\n2\t15"', "quote at line 2.*--no-quoted-cells"),
        ("a.txt", "id\tquestion\r\n1\ta".encode("utf-16"), "question.*--prompt-column"),
        ("a.doc", "PK", "--input-format"),
        ("a.xlsx", "PK", "cannot be read as a workbook"),
        ("a.jsonl.gz", LINES, "Not a gzipped file"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-9], "ended before"),
        ("a.parquet", "PAR1 and no more", "cannot be read as Parquet"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_ambiguous_file_is_refused_with_the_cause(read, name, content, cause):
    with pytest.raises(InvalidInputError, match=cause):
        read(name, content)


@pytest.mark.parametrize(("name", "form"), [("a.jsonl", "{}\n{}\n"), ("a.json", "[{},{}]"), ("a.txt", "{}\n{}")])
def test_a_row_past_the_limit_fails_alone(read, monkeypatch, name, form):
    for module in (dataset, json_rows, text_file):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 100)
    monkeypatch.setattr(text_file, "_PIECE_CHARACTERS", 16)
    long, short = read(name, form.format(json.dumps({"prompt": "a" * 1000}), json.dumps({"prompt": "b"})))
    assert ("limit" in long.problem, short.problem) == (True, None)


TEXT = st.text('ab "\\,;[]{}\n\r\t\u2028é', max_size=8)
VALUES = st.recursive(
    TEXT | st.integers(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=60)
@given(st.lists(st.fixed_dictionaries({"prompt": VALUES}), max_size=3), st.sampled_from([None, 1]), st.integers(2, 9))
def test_an_array_reads_the_same_wherever_its_pieces_end(read, monkeypatch, rows, indent, piece):
    monkeypatch.setattr(text_file, "_PIECE_CHARACTERS", piece)
    assert columns(read("a.json", json.dumps(rows, indent=indent, ensure_ascii=False))) == rows


@settings(max_examples=60)
@given(st.lists(TEXT, max_size=4), st.sampled_from(",;\t"))
def test_what_the_csv_module_writes_comes_back(read, prompts, delimiter):
    rows = [{"id": f"0{at}", "prompt": prompt} for at, prompt in enumerate(prompts)]
    writer = csv.DictWriter(file := io.StringIO(), ["id", "prompt"], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    assert columns(read("a.csv", file.getvalue())) == rows


@pytest.mark.parametrize(
    "prompts",
    [
        ['"Hello', "between", 'a screen of 15"'],
        ['"Hello', '15"', '"Again', 'and again"'],
        ['"Hello', "and no end"],
        ['"Hello" he said', '"All in quotes"', '""'],
    ],
)
@pytest.mark.parametrize("names", [["id", "prompt"], ["prompt", "id"], ["id", "prompt", "label"]], ids="-".join)
def test_stray_quotes_in_a_tsv_are_text(read, prompts, names):
    rows = [dict.fromkeys(names, str(at)) | {"prompt": prompt} for at, prompt in enumerate(prompts)]
    assert columns(read("a.tsv", "\n".join(map("\t".join, [names, *map(dict.values, rows)])))) == rows


@pytest.mark.parametrize("prompt", ["two\nlines", "def f():\n\treturn 1", 'Sum "b"\na\tb', "a\tb"])
@pytest.mark.parametrize("names", [["id", "prompt"], ["prompt", "id"], ["id", "prompt", "label"]], ids="-".join)
def test_a_quoted_cell_in_a_tsv_keeps_its_lines_and_tabs(read, prompt, names):
    row = dict.fromkeys(names, "1") | {"prompt": prompt}
    csv.writer(file := io.StringIO(), delimiter="\t", lineterminator="\n").writerows([row, row.values()])
    assert columns(read("a.tsv", file.getvalue())) == [row]


def test_quotes_that_could_be_either_are_settled_by_a_flag_or_by_excels_line_ends(read):
    table = 'prompt\n"Hello\n15"\n'
    assert columns(read("a.tsv", table, quoted_cells=True)) == [{"prompt": "Hello\n15"}]
    assert columns(read("a.tsv", table, quoted_cells=False)) == [{"prompt": '"Hello'}, {"prompt": '15"'}]
    assert columns(read("a.txt", 'prompt\r\n"Hello\n15"\r\n'.encode("utf-16"))) == [{"prompt": "Hello\n15"}]


def test_prompts_with_tabs_or_with_a_columns_name_are_no_header(read):
    assert [row.get("prompt") for row in read("a.txt", "a\tb\nc\tprompt")] == ["a\tb", "c\tprompt"]
    assert columns(read("a.csv", "prompt\nDefine table, query, index")) == [{"prompt": "Define table, query, index"}]


def saved(book):
    book.save(file := io.BytesIO())
    return file.getvalue()


def test_a_workbook_reads_as_its_cells_show(read):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Data")
    for cells in (
        ["Third set"],
        [],
        ["id", "system", "prompt", "max_tokens"],
        ["007", "Be brief.", "two\nlines", 12],
        [datetime.date(2020, 1, 2), None, 1.5, True],
        [],
        [3, None, "c"],
    ):
        sheet.append([None, *cells])
    sheet.merge_cells("C4:C5")
    rows = read("a.xlsx", saved(book))
    assert [[row.place, *row.columns.values()] for row in rows] == [
        ["Row 4", "007", "Be brief.", "two\nlines", "12"],
        ["Row 5", "2020-01-02", "Be brief.", "1.5", "TRUE"],
        ["Row 7", "3", "", "c", ""],
    ]
    more = book.create_sheet("More")
    more["A1"], more["A2"] = "instruction", "d"
    with pytest.raises(InvalidInputError, match=r"'Data', 'More'.*--sheet"):
        read("a.xlsx", saved(book))
    assert columns(read("a.xlsx", saved(book), sheet="More")) == [{"instruction": "d"}]
    more.sheet_state = "hidden"
    assert read("a.xlsx", saved(book)) == rows


@pytest.mark.parametrize(("name", "row"), [("a.jsonl.gz", '{"prompt": "%s"}\n'), ("a.tsv.gz", "1\t%s\n")])
def test_a_gzipped_file_is_never_held_whole(tmp_path, name, row):
    with gzip.open(tmp_path / name, "wt", compresslevel=1) as file:
        file.writelines(['id\tprompt\n1\t"Never closed\n', *[row % ("a" * 2000)] * 5000])
    tracemalloc.start()
    try:
        assert Dataset(tmp_path / name, BatchOptions()).size > 5000
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
    finally:
        tracemalloc.stop()


def test_a_rows_own_json_is_written_as_it_came(read):
    own = '{"prompt":"a\u2028b\\ud83d", "x": 1.10, "big": 1e400, "id": 123456789012345678901234567890'
    [row] = read("a.jsonl", own + "}")
    line = row.line_with({"response": "\x85\ud83d"}).decode()
    assert line == own.replace("\u2028", "\\u2028") + ', "response": "\\u0085\\ud83d"}\n'


def test_parquet_values_that_json_lacks_become_text(read):
    table = {
        "prompt": ["a"],
        "raw": [b"\xff"],
        "price": [decimal.Decimal("1.10")],
        "day": [datetime.date(2020, 1, 2)],
        "time": pa.array([1], pa.timestamp("ns")),
    }
    pq.write_table(pa.table(table), file := io.BytesIO())
    [row] = read("a.parquet", file.getvalue())
    expected = ["a", "/w==", "1.10", "2020-01-02", "1970-01-01 00:00:00.000000001", "b"]
    assert list(json.loads(row.line_with({"response": "b"})).values()) == expected


def test_cells_become_sampling_values_unless_they_are_ambiguous():
    cells = {"max_tokens": "1.000", "seed": "7.0", "stop": "[END]", "bad_words": '["a"]', "ignore_eos": "FALSE"}
    expected = {"max_tokens": "1.000", "seed": 7, "stop": "[END]", "bad_words": ["a"], "ignore_eos": False}
    assert sampling_of(Row("", cells, 0)) == expected
