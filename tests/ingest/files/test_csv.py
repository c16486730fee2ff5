import csv
import io
import unicodedata
from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ptreedb import Error
from ptreedb.ingest.files import csv_reader
from ptreedb.ingest.files.csv_parser import CsvParser

ROWS = [
    ["city", "day", "amount", "items"],
    ["Zürich", "2024-01-15", "12.5", "3"],
    ['São Paulo, "centro"', "2024-02-28", "-0.25", "1"],
    ["Málaga", "2024-03-03", "", "12"],
    ["Oslo", "2024-04-20", "7.75", "2"],
]
COLUMNS = {
    "city": [row[0] for row in ROWS[1:]],
    "day": [date.fromisoformat(row[1]) for row in ROWS[1:]],
    "amount": [12.5, -0.25, None, 7.75],
    "items": [3, 1, 12, 2],
}


def format_csv(rows=ROWS, **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


CLEAN, HEADER, BODY = format_csv(), format_csv(ROWS[:1]), format_csv(ROWS[1:])
TABLE_VARIANTS = {
    **{f"separator {item!r}": format_csv(delimiter=item) for item in ",;\t|"},
    **{f"line end {item!r}": format_csv(lineterminator=item) for item in ("\r\n", "\r", "\r\r\n")},
    **{
        item: CLEAN.encode(item)
        for item in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
    "utf-16-be with a byte order mark": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "all quoted": format_csv(quoting=csv.QUOTE_ALL),
    "backslashes": CLEAN.replace('""centro""', '\\"centro\\"'),
    "spaces before quotes": format_csv(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "padded": format_csv([[f" {cell}\xa0" for cell in row] for row in ROWS]),
    "separate accents": unicodedata.normalize("NFD", CLEAN),
    "no last line end": CLEAN.rstrip(),
    "empty columns": format_csv([["", *row[:2], "", *row[2:], ""] for row in ROWS]),
    "empty rows": f"\n\n{HEADER}\n,,,\n{BODY}  \n,,,\n\n",
    "separator line": "sep=;\n" + format_csv(delimiter=";"),
    "title": f"Orders, by city\n\n{CLEAN}",
    "padded title": f"Orders,,,\nExported:,2024-05-01,,\n{CLEAN}",
    "comments": f"# Orders\n# a,b\n{HEADER}# first\n{BODY}# last\n",
    "notes": f"{CLEAN}\nSource: shop, 2024\n* provisional\n",
    "total": f"{CLEAN}Total,,20,18\n",
    "repeated header": HEADER + format_csv(ROWS[1:3]) + HEADER + format_csv(ROWS[3:]),
    "wide details": f"Report,by,of,on\nShop,me,orders,paper\n\n{CLEAN}",
    "rule and count": f"{HEADER}----,---,------,-----\n{BODY}\n(4 rows affected)\n",
    "total and mean": f"{CLEAN}Total,,20,18\nAverage,,6.67,4.5\n",
    "total without a name": f"{CLEAN},,20,18\n",
    "total with a longer name": f"{CLEAN}All cities in total,,20,18\n",
    "numbered notes": f"{CLEAN}______\nNotes:\n1,Amounts are net of all taxes.\n",
    "fence": f"```csv\n{CLEAN}```\n",
}


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_variants_give_the_same_table(read_text, variant):
    assert read_text(TABLE_VARIANTS[variant]).columns == COLUMNS


def test_clean_file_has_no_notes(read_text):
    assert read_text(CLEAN + "\n").notes == ""


@pytest.mark.parametrize(
    ("variant", "note"),
    [
        ("title", "Skipped 1 line above the table: 'Orders, by city' in line 1."),
        (
            "notes",
            "Skipped 2 lines below the table (see skip_footer): the first is 'Source: shop, 2024' in line 7.",
        ),
        ("repeated header", "Skipped 1 repeated header: 'city, day, amount, items' in line 4."),
        ("cp1252", "as cp1252"),
    ],
)
def test_notes_report_skipped_rows_and_encoding(read_text, variant, note):
    assert note in read_text(TABLE_VARIANTS[variant]).notes


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1250", ["Łódź", "Kraków", "Gdańsk"]),
        ("cp1251", ["Москва", "Новосибирск"]),
        ("cp1253", ["Αθήνα", "Πάτρα"]),
        ("cp932", ["東京", "大阪", "さいたま"]),
        ("cp950", ["臺北市", "桃園市"]),
        ("cp1252", ["Tromsø", "Malmö", "Straße"]),
        ("cp1252", ["Müller", "paid £5.00", "paid £7.10"]),
        ("cp1252", ["µg/m³"]),
        ("cp1254", ["İstanbul", "Şanl\u0131urfa", "Muğla"]),
        ("cp949", ["서울", "부산", "대구"]),
        ("gb18030", ["北京", "上海", "广州"]),
        ("utf-8", ["é"]),
    ],
)
def test_encoding_is_detected_from_a_text_column(read_text, encoding, names):
    text = "name,n\n" + "".join(f"{name},{index}\n" for index, name in enumerate(names * 50))
    assert read_text(text.encode(encoding)).columns["name"] == names * 50


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_encoding_is_detected_after_many_ascii_rows(read_text, encoding):
    text = "name,n\n" + "plain,1\n" * 30_000 + "Tromsø,2\nStraße,3\n"
    assert read_text(text.encode(encoding)).columns["name"][30_000:] == ["Tromsø", "Straße"]


@pytest.mark.parametrize(("encoding", "name"), [("cp1250", "Łódź"), ("cp1251", "Москва"), ("cp932", "東京")])
def test_encoding_option_reads_other_code_pages(read_text, encoding, name):
    assert read_text(f"name,n\n{name},1\n".encode(encoding), encoding=encoding).columns["name"] == [name]


def test_pound_signs_are_detected_as_cp1252(read_text):
    assert read_text("n,x\n1,£5.00\n2,£7.10\n3,£12.50\n".encode("cp1252")).columns["x"] == [5, 7.1, 12.5]


def test_utf8_character_split_by_the_sample_is_decoded(read_text):
    for padding in ("", "a", "aa"):
        assert set(read_text(f"name{padding}\n" + "東京東京\n" * 50_000).table[0].to_pylist()) == {"東京東京"}


@pytest.mark.parametrize(
    ("text", "options", "columns"),
    [
        ("a^b\n1^2\n", {"separator": "^"}, {"a": [1], "b": [2]}),
        ("a,b\tc\n1,x\t2\n", {"separator": "tab"}, {"a,b": ["1,x"], "c": [2]}),
        ("a,b\n'x,y',1\n", {"quote": "'"}, {"a": ["x,y"], "b": [1]}),
        ('a\tb\n"x\t1\ny"\t2\n', {"quote": "none"}, {"a": ['"x', 'y"'], "b": [1, 2]}),
        ("a\nZürich\n".encode("cp850"), {"encoding": "cp850"}, {"a": ["Zürich"]}),
        ("\ufeffa\n1\n", {"encoding": "utf-8"}, {"a": [1]}),
        ('x,"y\na,b\n1,2\n', {"skip": 1}, {"a": [1], "b": [2]}),
        ("a,b\nc,d\n", {"header": False}, {"column1": ["a", "c"], "column2": ["b", "d"]}),
        ("7,3\n1,2\n", {"header": True}, {"7": [1], "3": [2]}),
        ("a,b\nc,d\ne,f\n", {"header": 2}, {"a c": ["e"], "b d": ["f"]}),
        ("a,b\n1,2\n3,4\n", {"skip_footer": 1}, {"a": [1], "b": [2]}),
        ("a,b\nx,2\nTotal,2\n", {"skip_footer": 0}, {"a": ["x", "Total"], "b": [2, 2]}),
    ],
)
def test_options_override_detection(read_text, text, options, columns):
    assert read_text(text, **options).columns == columns


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ('a,b\n1,"x\n2,y\n3,"z"\n4,w\n', {}, "misplaced quote in line 2"),
        ('a,b\n1,"Big" Joe\n2,"x\n3,"z"\n', {}, "misplaced quote in line 3"),
        ('a,b\n1,"x\n2,y\n', {}, "quote in line 2 never closes"),
        ("a\n1\n", {"separator": "::"}, "one ASCII character"),
        ("a\n1\n", {"encoding": "utf-9"}, "encoding must be one such as"),
        (b"a\n\xe9\n", {"encoding": "utf-8"}, "not valid utf-8"),
        ("a\n1\n", {"skip": 5}, "is empty"),
        ("a," * 10_001 + "a\n", {}, "more than 10,000 columns"),
        ("a,b\n" + "1,2\n" * 20_000 + "1," * 9000 + "\n", {}, "9,001 fields among far shorter"),
    ],
    ids=range(9),
)
def test_invalid_input_is_rejected(read_text, text, options, message):
    with pytest.raises(Error, match=message):
        read_text(text, **options)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    "start", ["x" * 200_000, "a\n" + "x" * 200_000, 'a\n"' + "x\n" * 100_000], ids=range(3)
)
def test_oversized_row_is_rejected(read_text, monkeypatch, start):
    monkeypatch.setattr(csv_reader, "MAX_ROW_LENGTH", 100_000)
    with pytest.raises(Error, match="the limit"):
        read_text(start)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("threads", [1, 3])
def test_chunk_boundaries_do_not_change_the_result(read_text, threads):
    rows = [[f"one\n\ntwo, {i}" if i % 3 else f'{i}" x', str(i), *["1.5"] * (i % 7 > 0)] for i in range(6000)]
    rows[5000][1] = "oops"
    text = f"Title\nnote,n,x\n{format_csv(rows)}\nSource: made up\n"
    loaded = read_text(text, threads=threads)
    assert loaded.columns == {
        "note": [row[0] for row in rows],
        "n": [None if i == 5000 else i for i in range(6000)],
        "x": [1.5 if i % 7 else None for i in range(6000)],
        "n_unparsed": ["oops" if i == 5000 else None for i in range(6000)],
    }
    line = 3 + format_csv(rows[:5000]).count("\n")
    assert f"'oops' in line {line}." in loaded.notes


@settings(max_examples=120)
@given(
    st.lists(st.lists(st.text('a,;"\n é', max_size=5), min_size=2, max_size=4), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_parser_inverts_csv_writer(rows, separator, quoting):
    text = format_csv(rows, delimiter=separator, quoting=quoting)
    chunk = CsvParser("a", separator, '"').parse_chunk(f"{text}\n".encode())
    assert [[cell for cell in row if cell is not None] for row in chunk.block.to_rows()] == rows
    assert chunk.block.lines.tolist() == [format_csv(rows[:index]).count("\n") for index in range(len(rows))]
    assert (chunk.remainder, chunk.misquoted_line) == (b"", None)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_quoted_line_ends_and_empty_strings_are_kept(read_text, line_end):
    fields = {'"a\r\nb\rc\nd"': "a\r\nb\rc\nd", '""': "", "": None}
    lines = ["x,n,y", *(f"{field},{index},{field}" for index in range(1500) for field in fields), ""]
    columns = read_text(line_end.join(lines)).columns
    assert columns["x"] == columns["y"] == list(fields.values()) * 1500


def test_quoted_empty_field_is_null_where_every_field_is_quoted(read_text):
    assert read_text('"x","n"\n"a","1"\n"","2"\n').columns["x"] == ["a", None]


def test_byte_order_mark_before_a_quote_is_ignored(read_text):
    loaded = read_text('a,b,c\n1,2,3\n\ufeff"4,5",6\n7,8,9\n7,8,9\n', decimal=",")
    assert loaded.columns["a"] == [1, 4.5, 7, 7]
    with pytest.raises(Error, match="never closes"):
        read_text(',\n\ufeff"""\r111p,\r9')
