"""Files as people save them give the clean file's rows, or a message that names the cause."""

import gzip
import io
import json
import re

import pytest

pytest.importorskip("duckdb")

import pandas as pd

from fpsloss.twotower import InputError, export
from fpsloss.twotower.config import DataConfig
from fpsloss.twotower.data import read_log, read_queries
from fpsloss.twotower.files import Table

BIG = str(2**64 - 1)
CLEAN = f"""user_id,item_id,rating,date
007,85123A,1.5,2024-02-13
7,#1,0,2024-02-01
{BIG},NA,2,2024-03-01
"""
ROWS = [("7", "#1", False), ("007", "85123A", True), (BIG, "NA", True)]


def rows(source, **options):
    data, _ = read_log(source, DataConfig(**options))
    ids = data.query_ids[data.queries.numpy()], data.doc_ids[data.docs.numpy()]
    return list(zip(*ids, data.positive.tolist(), strict=True))


@pytest.fixture
def file(tmp_path):
    def write(text, name="log[1]'s.csv"):
        content = text.encode()
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
        return tmp_path / name

    return write


def dated(*dates):
    return re.sub(r"2024-..-..", "{}", CLEAN).format(*dates)


SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "header case": CLEAN.replace("user_id,item_id,rating", "User ID, ItemId,RATING"),
    "title": "Sales in 2024\n\n" + CLEAN,
    "padded title": "Sales in 2024,,,\n,,,\n" + CLEAN,
    "blank rows": CLEAN.replace("\n7,", "\n\n,,,\n7,") + "\n\n",
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "spaces": CLEAN.replace(",", ", "),
    "dots": dated("13.02.2024", "1.2.2024", "01.03.2024"),
    "day first": dated("13/02/24", "01/02/24", "01/03/24"),
    "month first": dated("2/13/2024 9:05 PM", "2/1/2024", "3/1/2024 10:00:01"),
    "month names": dated("13 Feb 2024", '"Feb 1, 2024"', "1 March 2024"),
    "zones": dated("2024-02-01T10:00:00Z", "2024-02-01T11:00:00+02:00", "2024-03-01 00:00"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_file_gives_the_clean_rows(file, name):
    assert rows(file(SAVED[name])) == ROWS


def test_every_format_gives_the_same_rows(file, tmp_path):
    frame = pd.read_csv(io.StringIO(CLEAN), dtype={"user_id": str}, keep_default_na=False)
    frame["date"] = pd.to_datetime(frame["date"])
    frame.to_parquet(tmp_path / "log.parquet")
    records = frame.astype({"date": str}).to_dict("records")
    records[2]["user_id"] = int(BIG)
    lines = "\n".join(map(json.dumps, records))
    files = file(CLEAN, "a.csv.gz"), file(lines, "a.jsonl"), file(lines, "a.jsonl.gz")
    for source in frame, tmp_path / "log.parquet", *files:
        assert rows(source) == ROWS


def test_dropped_rows_are_counted_aloud(caplog):
    frame = pd.DataFrame({"user": [1, None, 3, None], "item": ["a", "b", " ", None]})
    assert rows(frame) == [("1", "a", True)]
    assert "dropped 3 rows (1 blank, 1 with no user, 1 with no item)" in caplog.text


def test_without_a_header_the_first_columns_are_query_and_doc(file, caplog):
    assert rows(file("1,2,9\n3,4,9\n")) == [("1", "2", True), ("3", "4", True)]
    assert "has no header" in caplog.text
    assert rows(file("a,b\nc,d\n"), header=False) == [("a", "b", True), ("c", "d", True)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("who,item\na,b\n", "no query column.*'who', 'item'.*--query-col"),
        ("user,item,item\na,b,c\n", "2 columns named"),
        ("user,item\n", "no usable rows"),
        ("", "is empty"),
        ('user,item\n1,"open\n2,x\n3,y\n', "quote"),
        ("user,item\n1,2\n3,4,5\n6,7\n", "more or fewer cells"),
        (dated("03/02/2024", "01/02/2024", "01/03/2024"), "'03/02/2024'.*day or the month"),
        (dated("2024-02-13", "soon", "2024-03-01"), "'soon', in row 2 of column 'date'"),
        (CLEAN.replace("1.5", "good"), "'good', in row 1 of column 'rating'"),
        (CLEAN.replace("1.5", '"1,500"'), "decimal comma or a thousands separator"),
        (CLEAN.replace(",", ";").replace("1.5", "1.500"), "decimal point or a thousands separator"),
        ("user,item\r\n1,2\n3,4\r\n", "mixed line ends"),
        # Past the sniffer's sample, where DuckDB's lenient mode would cut the row short.
        pytest.param("user,item\n" + "1,2\n" * 30000 + "3,4,5\n", "Line: 30002", id="late cell"),
        pytest.param("user,item\n" + "1,2\n" * 30000 + "3,4\r\n5,6", "mixed line", id="late CR"),
        ("user,item,label\na,b,0\n", "no row .* positive 'label'"),
    ],
)
def test_a_mistake_or_a_doubt_is_named(file, text, message):
    with pytest.raises(InputError, match=message):
        rows(file(text))


def test_an_option_settles_a_doubt(file):
    text = dated("03/02/2024", "01/02/2024", "01/03/2024").replace("1.5", '"1,500"')
    assert rows(file(text), time_format="%d/%m/%Y", decimal=",") == ROWS


@pytest.mark.parametrize(("decimal", "group"), [",.", ".,"])
def test_a_decimal_mark_drops_only_the_marks_between_thousands(file, decimal, group):
    def numbers(source):
        return Table(source, DataConfig(decimal=decimal)).numbers(0).tolist()

    cells = [f"1{group}250", f"-1{group}234{group}567{decimal}5", f"0{decimal}125"]
    assert numbers(pd.DataFrame({"x": cells})) == [1250, -1234567.5, 0.125]
    for cell in f"1{group}5", f"0{group}125":
        with pytest.raises(InputError, match="with the decimal mark"):
            numbers(pd.DataFrame({"x": [cell]}))
    for stored in pd.DataFrame({"x": [1.125]}), file('{"x": 1.125}', "a.jsonl"):
        assert numbers(stored) == [1.125]
    assert rows(file(SAVED["dots"].replace("1.5", "1")), decimal=decimal) == ROWS


@pytest.mark.parametrize("odd", ["007", "85123A", 2**64 - 1])
def test_one_odd_id_among_a_frames_ints_comes_back_as_typed(odd):
    users = pd.Series([*range(1234), odd, *range(4000)], dtype=object)
    assert rows(pd.DataFrame({"user": users, "item": "a"}))[1234] == (str(odd), "a", True)


def test_a_frame_needs_no_column_names_and_may_have_other_columns_of_any_type():
    assert rows(pd.DataFrame([["a", "b", pd.Period("2024-01")]])) == [("a", "b", True)]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (pd.DataFrame({"user": [2**60 + 1, None], "item": "a"}), "lost the id's last digits"),
        (pd.DataFrame({"user": ["a"], "item": [["b", "c"]]}), "'item' holds lists"),
        (pd.DataFrame([["a", "b", "c"]], columns=["user", "item", "item"]), "2 columns named"),
        ([("a", "b")], "a path or a pandas data frame; got a list"),
    ],
)
def test_ids_that_would_be_misread_are_refused(source, message):
    with pytest.raises(InputError, match=message):
        rows(source)


@pytest.mark.parametrize("header", ["", "who\n", "Query\n"])
def test_the_first_line_of_a_bare_list_is_a_query(file, header):
    listed = file(f'{header}my card\n"no, the pin"\n')
    assert read_queries(listed, DataConfig(query_col="who")) == ["my card", "no, the pin"]


def test_an_output_is_what_its_name_says(tmp_path):
    frame = pd.DataFrame({"id": pd.array(["a"], "string"), "rank": 1})
    export.write_table([frame], tmp_path / "top.tsv.gz")
    assert gzip.decompress((tmp_path / "top.tsv.gz").read_bytes()) == b"id\trank\na\t1\n"
    export.write_table([frame], tmp_path / "top.pq")
    assert pd.read_parquet(tmp_path / "top.pq")["id"].tolist() == ["a"]
    with pytest.raises(InputError, match=r"name it \.csv"):
        export.write_table([frame], tmp_path / "top.xlsx")


def test_no_id_becomes_a_formula(tmp_path):
    ids = ["=1+1", "+A1", "-A1", "@x", "-2+3", "-5", "-1.5e3", "007", 'a,"b"']
    frame = pd.DataFrame({"id": pd.array(ids, "string"), "score": -0.5})
    export.write_table([frame[:4], frame[4:]], tmp_path / "top.csv")
    back = pd.read_csv(tmp_path / "top.csv", dtype=str)
    assert back["id"].tolist() == [f"'{x}" for x in ids[:5]] + ids[5:]
    assert set(back["score"]) == {"-0.5"}
    export.write_table([frame[:4], frame[4:]], tmp_path / "top.parquet")
    assert pd.read_parquet(tmp_path / "top.parquet")["id"].tolist() == ids
