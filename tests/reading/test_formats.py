"""JSON lines, CSV and Parquet, however they were saved."""

import gzip
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pystorm import InvalidTopology, PystormError
from pystorm.connectors.files import FileSpout, content
from pystorm.formats.csv_encoder import CsvEncoder
from pystorm.formats.typed import Column
from pystorm.formats.typed_encoders import DelimitedEncoder
from pystorm.testing import run
from support import chain

TABLE = 'id,name,price\n1,"Hopper, Grace",2.50\n2,"two\nlines",\n3,Zoë,7\n'
ROWS = [("1", "Hopper, Grace", "2.50"), ("2", "two\nlines", ""), ("3", "Zoë", "7")]
FIELDS = ["id", "name", "price"]


def separated(by):
    return TABLE.replace(",", by).replace(f"Hopper{by}", "Hopper,")


def ended(by):
    return TABLE.replace("\n", by).replace(f"two{by}", "two\n")


SAVED = {
    "plain": TABLE,
    "crlf": ended("\r\n"),
    "cr": ended("\r"),
    "mark": "\ufeff" + TABLE,
    "no last line end": TABLE.rstrip(),
    "semicolons": separated(";"),
    "tabs": separated("\t"),
    "bars": separated("|"),
    "spaces after commas": separated(", "),
    "hint": "sep=:\n" + separated(":"),
    "blank rows": "\n" + ended("\n\n  \n,,\n"),
    "trailing commas": ended(",\n"),
    "title": "Prices of May\n\n" + TABLE,
    "padded title": "Prices,,\n,,\n" + TABLE,
    "title with another separator": "Prices; May\n" + TABLE,
    "spaced header": TABLE.replace("id,name,price", " id ,name , price"),
}


@pytest.fixture
def read(start, tmp_path):
    def read(data, format="csv", name="in", **options):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return start(FileSpout(tmp_path, format=format, **options)).to_end()

    return read


@pytest.mark.parametrize("fields", [None, FIELDS])
@pytest.mark.parametrize("saved", SAVED)
def test_csv_reads_the_same_however_it_was_saved(read, saved, fields):
    task = read(SAVED[saved], fields=fields)

    assert (task.spout.outputs, task.rows, task.letters) == (FIELDS, ROWS, [])


def test_csv_may_be_compressed_and_in_any_encoding(read):
    assert read(gzip.compress(TABLE.encode("utf-16")), name="a.gz", encoding="utf-16").rows == ROWS


def test_columns_are_matched_by_name_in_each_file(read):
    read("user_id,Name\n1,a\n", name="a")
    later = "Exported,today\nNAME;more;User ID\nb;x;2\n"

    with pytest.raises(PystormError, match=r"also has \['more'\].*=\['user_id', 'Name', 'more'\]"):
        read(later, name="b")
    task = read(later, name="b", fields=["user_id", "Name"])

    assert (task.spout.outputs, task.rows) == (["user_id", "Name"], [("1", "a"), ("2", "b")])


@pytest.mark.parametrize(
    ("text", "message", "option", "first"),
    [
        ("a,b;c\n1,2;3\n", "by ',' or by ';'.*separator=", {"separator": ";"}, ("1,2", "3")),
        ("By,me\na,b,c\n1,2,3\n", "line 1 has 2 cells.*header=2", {"header": 2}, ("1", "2", "3")),
        ("Who,,What\na,b,c\nx,y,z\n", "not name every.*header=2", {"header": 2}, ("x", "y", "z")),
        ("1,x\n2,y\n", "looks like data", {"header": 0, "fields": ["a", "b"]}, ("1", "x")),
        ("land,2024\nPeru,3\n", "looks like data.*header=1", {"header": 1}, ("Peru", "3")),
        ("a,b,a\n1,2,3\n", "'a' 2 times.*fields=", {"fields": ["b"]}, ("2",)),
        (b"a\nZo\xeb\n", "line 2, is not utf-8.*encoding=", {"encoding": "cp1252"}, ("Zoë",)),
    ],
)
def test_what_is_ambiguous_stops_and_names_the_option(read, text, message, option, first):
    with pytest.raises(PystormError, match=message):
        read(text)

    assert read(text, **option).rows[0] == first


def test_a_single_column_keeps_a_value_that_equals_its_name(read):
    assert read('word\nword\n"a,b"\nc;d\ne\n').rows == [("word",), ("a,b",), ("c;d",), ("e",)]


def test_an_empty_cell_in_quotes_makes_a_row(read, caplog):
    """CSV writers, and so `FileSink`, mark a single column's empty value in this way."""
    assert read('n\n1\n""\n\n2\n', fields={"n": int}).rows == [(1,), (None,), (2,)]
    assert read('""\n', header=0, fields=["s"]).rows == [("",)]
    assert not caplog.text

    assert read('a,b\n"",\n,\n"",""\n').rows == [("", "")] * 2
    assert "rows of only separators" in caplog.text


def test_bad_csv_records_are_dead_letters_and_spoil_no_others(read, tmp_path):
    text = 'n,s\n1,"a\nb"\n2\n3,x,y\nfour,x\nn,s\n,empty\n5,"open\n6,five" inch\n7,"never\n8,z\n'

    task = read(text, fields={"n": int, "s": None})

    assert task.rows == [(1, "a\nb"), (None, "empty"), (6, 'five" inch'), (8, "z")]
    reasons = {record: why.removeprefix(f"{tmp_path}/in, ") for record, why in task.letters}
    assert reasons.pop("four,x").startswith("line 6, has 'four' as 'n'")
    assert reasons.pop('5,"open').startswith("line 9, is not CSV")
    assert reasons == {
        "2": "line 4, should have 2 cells, and has 1.",
        "3,x,y": "line 5, should have 2 cells, and has 3.",
        "n,s": "line 7, repeats the header.",
        '7,"never': "line 11, is not CSV: a quote is never closed.",
    }


def test_false_is_false(read):
    task = read("ok\nTRUE\nfalse\n0\nmaybe\n", fields={"ok": bool})

    assert (task.rows, len(task.letters)) == ([(True,), (False,), (False,)], 1)


def test_a_cell_may_be_larger_than_a_block(read):
    cell = "x,y\n" * 400_000

    assert read(f'a,b\n1,"{cell}"\n2,z\n').rows == [("1", cell), ("2", "z")]


def test_json_lines_have_the_keys_of_the_first_objects(tmp_path):
    lines = ['\ufeff{"a": 1}', "", '{"b": [{"c": null}], "a": 18446744073709551616}', "{oops", "7"]
    (tmp_path / "in").write_bytes("\r\n".join(lines).encode() + b'\n{"a": "\xff"}\n{"b": 2}')

    result = run(chain(FileSpout(tmp_path, format="jsonl")))

    assert [row._asdict() for row in result["source"]] == [
        {"a": 1, "b": None},
        {"a": 2**64, "b": [{"c": None}]},
        {"a": None, "b": 2},
    ]
    places = [letter.error.split(", ")[1] for letter in result.dead_letters]
    assert places == ["line 4", "line 5", "line 6"]


def test_a_fraction_is_not_cut_off_to_fit_an_int(read):
    task = read('{"n": 1.5}\n{"n": 2.0}\n{"n": "3"}\n', "jsonl", fields={"n": int})

    assert task.rows == [(2,), (3,)]
    [(_, why)] = task.letters
    assert why.endswith("its fraction would be lost")


def test_json_keys_are_matched_loosely_and_a_likely_typo_is_warned_of(read, caplog):
    task = read('{"UserID": "1", "name": "a"}', "jsonl", fields={"user_id": int, "nme": None})

    assert task.rows == [(1, None)]
    assert "without 'nme', which is None for them. Did you mean 'name'?" in caplog.text


def test_far_into_a_file_a_dead_letter_has_the_offset(read, monkeypatch):
    monkeypatch.setattr(content, "_MAX_COUNTED_BYTES", 1000)

    task = read('{"a": 10}\n' * 120_000 + "oops\n", "jsonl")

    assert "the line at byte 1,200,000, is not a JSON object" in task.letters[0][1]


@pytest.mark.parametrize("depth", [1100, 100_000])
def test_a_line_too_deep_for_a_tuple_is_a_dead_letter_and_a_long_flat_one_is_not(tmp_path, depth):
    deep, flat = '{"a": ' * depth + "0" + "}" * depth, [[0]] * 2000
    (path := tmp_path / "in").write_text(f'{{"a": 1}}\n{deep}\n{{"a": {flat}}}\n')

    result = run(chain(FileSpout(path, format="jsonl")))

    assert result["source"] == [(1,), (flat,)]
    [letter] = result.dead_letters
    assert "line 2, is nested more than 1,000 deep" in letter.error
    assert deep.encode() in letter.values


def test_parquet_keeps_its_types(tmp_path):
    at = pa.timestamp("ns", "UTC")
    table = {
        "at": pa.array([1_500, None], at),
        "nested": pa.array([{"at": [1_500]}, None], pa.struct({"at": pa.list_(at)})),
        "day": [date(2024, 5, 1), None],
        "price": [Decimal("2.50"), None],
        "kind": pa.array(["a", "b"]).dictionary_encode(),
    }
    pq.write_table(pa.table(table), tmp_path / "in.parquet", row_group_size=1)

    rows = run(chain(FileSpout(tmp_path, format="parquet")))["source"]

    moment = datetime(1970, 1, 1, 0, 0, 0, 1, UTC)
    assert rows[0]._fields == tuple(table)
    assert rows == [
        (moment, {"at": [moment]}, date(2024, 5, 1), Decimal("2.50"), "a"),
        (None, None, None, None, "b"),
    ]


def test_a_parquet_row_that_cannot_be_converted_is_a_dead_letter(start, tmp_path):
    pq.write_table(pa.table({"N": list("12x4y6")}), tmp_path / "in", row_group_size=4)

    task = start(FileSpout(tmp_path, format="parquet", fields={"n": int})).to_end()

    assert task.rows == [(1,), (2,), (4,), (6,)]
    assert [(v, why.split(", ")[1]) for v, why in task.letters] == [("x", "row 3"), ("y", "row 5")]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (TABLE, {"fields": ["id", "nme"]}, "no column 'nme'.*Did you mean 'name'"),
        (TABLE, {"fields": ["x"]}, "no header with the columns.*header=0"),
        (TABLE, {"format": "parquet"}, "cannot be read as Parquet"),
        (b"PAR1\x15\0", {}, 'format="parquet"'),
        (b"PK\3\4", {}, "save it as CSV"),
        (gzip.compress(b"a", mtime=0), {"format": "text"}, r"must end in \.gz"),
        ('[\n {"a": 1}\n]', {"format": "jsonl"}, "one JSON document"),
        ('{\n  "a": 1\n}', {"format": "jsonl", "fields": ["a"]}, "one JSON document"),
        ("", {}, "no csv record.*fields="),
    ],
)
def test_a_file_that_is_not_what_was_asked_for_says_so(read, data, options, message):
    with pytest.raises(PystormError, match=message):
        read(data, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "json"}, "Did you mean 'jsonl'"),
        ({"format": "csv"}, "no file at.*fields="),
        ({"fields": ["a"]}, "needs a format with columns"),
        ({"format": "jsonl", "separator": ";"}, "only with"),
        ({"format": "csv", "fields": "a"}, "must be names"),
        ({"format": "csv", "separator": "::"}, "one character"),
        ({"format": "csv", "header": False}, "name the columns"),
        ({"format": "parquet", "follow": True}, "cannot follow Parquet"),
        ({"encoding": "utf-16", "follow": True}, "cannot follow utf-16"),
    ],
)
def test_wrong_options_are_refused_when_the_topology_is_built(tmp_path, options, message):
    with pytest.raises(InvalidTopology, match=message):
        FileSpout(tmp_path / "none", **options)


@pytest.mark.parametrize("format", ["text", "csv", "jsonl", "parquet"])
def test_a_regular_file_is_read_in_the_form_that_is_wanted(start, tmp_path, format):
    path, fields = tmp_path / "in", None if format == "text" else {"a": int, "b": str}
    texts = {"text": "é\r\n", "csv": 'a,b\n1,"é"\n', "jsonl": '{"a": 1, "b": "é"}\n'}
    if format == "parquet":
        pq.write_table(pa.table({"a": [1], "b": ["é"]}), path)
    else:
        path.write_bytes(texts[format].encode())

    task = start(FileSpout(path, format=format, fields=fields)).to_end()

    assert task.rows == [(1, "é") if fields else ("é",)]
    assert task.forms == {"arrow" if task.arrow else "columns"}


BLANKS = {"s": ["a", None, " ", "b"], "n": [1, None, None, None]}
TYPED = [Column("s", pa.string(), "VARCHAR"), Column("n", pa.int64(), "BIGINT")]


@pytest.mark.parametrize(
    "encode",
    [
        lambda: CsvEncoder().encode(("s", "n"), list(BLANKS.values())),
        lambda: CsvEncoder().encode_arrow(pa.record_batch(BLANKS)),
        lambda: DelimitedEncoder(TYPED, ",", True).encode_arrow(pa.record_batch(BLANKS)),
    ],
)
def test_blank_rows_that_we_write_are_read_back(read, encode):
    rows = read(f"s,n\r\n{encode().decode()}", fields={"s": str, "n": int}).rows

    assert rows == [("a", 1), ("", None), (" ", None), ("b", None)]
