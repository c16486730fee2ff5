"""Header, footer and data row detection."""

import random
from collections import Counter

import pytest

from ptreedb import Error
from tests.support.layouts import check_layout, check_plain_table


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("1,a\n2,b\n", {"column1": [1, 2], "column2": ["a", "b"]}),
        (
            "1,x,2\n3,4,5\n6,7,8\n",
            {
                "column1": [1, 3, 6],
                "column2": [None, 4, 7],
                "column3": [2, 5, 8],
                "column2_unparsed": ["x", None, None],
            },
        ),
        ("a,b\n", {"a": [], "b": []}),
        ("x\n1\n2\n", {"x": [1, 2]}),
        ("x\n1,5\n2,25\n", {"x": [1.5, 2.25]}),
        ("name\nOslo, Norway\nLyon\nPorto\n", {"name": ["Oslo, Norway", "Lyon", "Porto"]}),
        ("a,A,,a\n1,2,3,4\n", {"a": [1], "A_1": [2], "column3": [3], "a_2": [4]}),
        ("a,b,c\n1,2,3\n4\n5,6\n", {"a": [1, 4, 5], "b": [2, None, 6], "c": [3, None, None]}),
        ("a,b\n1,2\n3,4,5\n6,7\n", {"a": [1, 3, 6], "b": [2, 4, 7], "column3": [None, 5, None]}),
        ("x,y\nm,kg\n1,2\n3,4\n", {"x m": [1, 3], "y kg": [2, 4]}),
        ("id,size,\n,min,max\na,1,2\nb,3,4\n", {"id": ["a", "b"], "size min": [1, 3], "size max": [2, 4]}),
        ("city,2019,2020\nOslo,5,7\nLyon,3,4\n", {"city": ["Oslo", "Lyon"], "2019": [5, 3], "2020": [7, 4]}),
        (",0,1\n0,1.5,2.5\n1,3.5,4.5\n", {"column1": [0, 1], "0": [1.5, 3.5], "1": [2.5, 4.5]}),
        ('"x" "y"\n"p" 1 2\n"q" 3 4\n', {"column1": ["p", "q"], "x": [1, 3], "y": [2, 4]}),
        ('"a" "b" "x"\n"p q" "r" 1\n"s" "t" 2\n', {"a": ["p q", "s"], "b": ["r", "t"], "x": [1, 2]}),
        (",0\n0,1.5\n1,2.5\n", {"column1": [0, 1], "0": [1.5, 2.5]}),
        (",x,x\n,min,max\nk,,\na,1,2\nb,3,4\n", {"k": ["a", "b"], "x min": [1, 3], "x max": [2, 4]}),
        ("#t x y z\n#s m m m\n1 2 3 4\n", {"t s": [1], "x m": [2], "y m": [3], "z m": [4]}),
        ("# my data\n# x y\n1 2\n3 4\n", {"x": [1, 3], "y": [2, 4]}),
        (
            "n,x,y\nA,1,2\nB,3,4\nC,see: notes,\n",
            {
                "n": ["A", "B", "C"],
                "x": [1, 3, None],
                "y": [2, 4, None],
                "x_unparsed": [None, None, "see: notes"],
            },
        ),
        ("Model,A\nRate,0.5\nt,x\n" + "1,2\n" * 4, {"t": [1] * 4, "x": [2] * 4}),
        ("Logger,A,17,B\nt,x,y\n" + "1,2,3\n" * 4, {"t": [1] * 4, "x": [2] * 4, "y": [3] * 4}),
        ("shop,x\nA,1\nB,2\nTotal Wine,4\n", {"shop": ["A", "B", "Total Wine"], "x": [1, 2, 4]}),
        ("id,5,10,15,20\na,1,7,2,9\n", {"id": ["a"], "5": [1], "10": [7], "15": [2], "20": [9]}),
        ("# of items,x\n1,2\n", {"# of items": [1], "x": [2]}),
        ("# Some words about it all\n" * 150 + "1 2\n3 4\n", {"column1": [1, 3], "column2": [2, 4]}),
        ("#  x     y\n  1.5    20\n 10.5     3 \n", {"x": [1.5, 10.5], "y": [20, 3]}),
        ('part,n\n5" pipe,1\nnut,2\n3" nail,3\n', {"part": ['5" pipe', "nut", '3" nail'], "n": [1, 2, 3]}),
        ('dir,n\n"C:\\a\\",1\n"b",2\n', {"dir": ["C:\\a\\", "b"], "n": [1, 2]}),
        ("tag,n\n#1,1\n#2,2\n", {"tag": ["#1", "#2"], "n": [1, 2]}),
        ("name,x\nAda,1\nBo,2\nCy,\n", {"name": ["Ada", "Bo", "Cy"], "x": [1, 2, None]}),
        (
            "name,x,y\nAda,,\nBo,2,3\nCy,4,5\n",
            {"name": ["Ada", "Bo", "Cy"], "x": [None, 2, 4], "y": [None, 3, 5]},
        ),
    ],
)
def test_layout_gives_expected_columns(read_text, text, columns):
    assert read_text(text).columns == columns


@pytest.mark.parametrize(
    "text",
    [
        "site,pb,cd\nA,<0.05,<0.01\nB,1.5,2.1\nC,2.5,4.1\nD,3.5,6.1\n",
        "site,pb,cd\nA,pending,lost\nB,1.5,2.1\nC,2.5,4.1\nD,3.5,6.1\n",
        "pb,cd\n<0.05,<0.01\n1.5,2.1\n2.5,4.1\n3.5,6.1\n",
        "pb,cd\nBDL,BDL\n1.5,BDL\nBDL,4.1\n" + "3.5,6.1\n" * 9,
        "rating,n\nGood,5\nPoor,2\nAverage,9\n",
        "title,n\nUp,1\nHeat,2\nThe Lord of the Rings,\n",
        "title,n\nUp,1\nHeat,2\nAlien: Covenant,\n",
        "invoice,n\n1,5\nC2,\n3,7\n4,7\n5,7\nC6,\n",
        "rating,n\nGood,5\nPoor,2\nAverage,7\n",
        "company,revenue,staff\nShell,380,90\nBP,240,70\nEni,130,32\nTotal,260,101\n",
        "company,revenue,staff\nShell,380,90\nBP,240,70\nTotal,260,160\n",
    ],
)
def test_data_row_is_not_skipped_for_its_label(read_text, text):
    header, *rows = text.splitlines()
    table = read_text(text).table
    names = [name for name in table.column_names if not name.endswith("_unparsed")]
    assert (names, len(table)) == (header.split(","), len(rows))


@pytest.mark.parametrize(
    ("text", "row_count"),
    [
        ("site,pb,depth\nname,mg/L,cm\nA,1.5,2\nB,2.5,4\n", 2),
        ("shop,x\nA,1\nB,2\nTotal,3\n", 2),
        ("shop,x\nA,1\nB,2\nSource: shop,\n", 2),
        ("site,pb,pb\nA,<0.05,<0.01\nB,1.5,2.1\nC,2.5,4.1\nD,1.5,2\n", 4),
        ("shop;x\nA;1,5\nB;2\nC;2\nMean;1,83\nMedian;2\n", 3),
        ("shop,x\nA,33.3\nB,33.3\nC,33.3\nTotal,100.0\n", 3),
        ("shop,x\nA,1\nB,2\nSubtotal,3\nC,4\nGrand total,7\n", 3),
        ("shop,x\nA,1\nB,2\n\nTotal,50\n", 2),
        ("year,x\n2023,1\n2024,2\nTotal,50\n", 2),
    ],
)
def test_header_or_summary_row_is_skipped_on_evidence(read_text, text, row_count):
    assert len(read_text(text).table) == row_count


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(("last_row", "row_count"), [("Total,60000", 20_000), ("Total,9", 20_001)])
def test_total_of_several_blocks_is_checked(read_text, last_row, row_count):
    assert len(read_text("shop,x\n" + "A,2\nB,4\n" * 10_000 + f"{last_row}\n").table) == row_count


def format_rows(row_count, template="site {0},{1},{2}\n", seed=0):
    generator = random.Random(seed)
    rows = [(index, generator.randint(100, 999), generator.randint(1000, 9999)) for index in range(row_count)]
    return "".join(template.format(*row) for row in rows), *(
        sum(row[column] for row in rows) for column in (1, 2)
    )


ROWS, X_SUM, Y_SUM = format_rows(30)


@pytest.mark.parametrize("check", [check_layout, check_plain_table])
def test_generated_layouts_are_not_misread(tmp_path, check):
    outcomes = Counter(check(seed, tmp_path) for seed in range(60))
    assert outcomes["misread"] == 0
    assert outcomes["refused"] <= 1


def test_notes_give_the_lines_of_header_and_data(read_text):
    notes = read_text(f"Title\n\nsite,x,y\n,m,kg\n{ROWS}\nSource: made up\n").notes
    assert "Found a header in lines 3 to 4 and data in lines 5 to 34." in notes


def test_ambiguous_header_is_refused_with_both_readings(read_text):
    text = f"site,x,y\nunknown site,pending,lost\n{ROWS}"
    with pytest.raises(
        Error, match=r"line 1 \(set skip=0 and header=1\), or .* 1 to 2 \(set skip=0 and header=2"
    ):
        read_text(text)
    assert [len(read_text(text, skip=0, header=count).table) for count in (1, 2)] == [31, 30]


def test_ambiguous_second_table_is_refused_with_both_readings(read_text):
    rows = format_rows(30, "site {0},{1}\n")[0]
    text = f"site,x\n{rows}\ntrade,price\n{rows}"
    with pytest.raises(Error, match=r"line 33 is the header of a second table .*skip_footer=0"):
        read_text(text)
    assert read_text(text, table_number=2).table.column_names == ["trade", "price"]
    assert len(read_text(text, skip_footer=0).table) == 61


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("row_count", [3, *range(940, 980, 5), 4000])
def test_table_number_selects_a_table_across_blocks(read_text, row_count):
    rows = format_rows(row_count)[0]
    text = f"site,x,y\n{rows}\nTrades\ntrade,fee,price\n{rows}\ntrade,low,high\n{ROWS}"
    first, second, third = (read_text(text, table_number=number) for number in (None, 2, 3))
    assert (first.table.column_names, len(first.table)) == (["site", "x", "y"], row_count)
    assert (second.table.column_names, len(second.table)) == (["trade", "fee", "price"], row_count)
    assert (third.table.column_names, len(third.table)) == (["trade", "low", "high"], 30)
    assert "Set table_number=2" in first.notes
    with pytest.raises(Error, match="has 3 tables"):
        read_text(text, table_number=4)


@pytest.mark.parametrize(
    "footer",
    [
        f"Yhteensä,{X_SUM},{Y_SUM}\n",
        f"Razem,,{Y_SUM}\n",
        f"Keskiarvo,{X_SUM / 30:.2f},{Y_SUM / 30:.2f}\nYhteensä,{X_SUM},{Y_SUM}\n",
        f"\nAll sites,{X_SUM},{Y_SUM}\nChange (%),6,-2\n",
        "\nOther figures\n2024-01-01,a,b\n2024-01-02,c,d\n2024-01-03,e,f\n",
    ],
)
def test_rows_below_the_table_are_skipped_under_any_label(read_text, footer):
    assert read_text(f"site,x,y\n{ROWS}{footer}").columns == read_text(f"site,x,y\n{ROWS}").columns


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(("error", "row_count"), [(0, 25_000), (100_000, 25_001)])
def test_total_of_several_blocks_is_recognized_under_any_label(read_text, error, row_count):
    rows, x_sum, y_sum = format_rows(25_000)
    assert (
        len(read_text(f"site,x,y\n{rows}Yhteensä,{x_sum + error},{y_sum + 9 * error}\n").table) == row_count
    )


@pytest.mark.usefixtures("small_chunks")
def test_subtotals_are_skipped_in_every_block(read_text):
    groups = [format_rows(40, seed=seed) for seed in range(150)]
    text = "".join(f"{rows}Välisumma,{x_sum},{y_sum}\n" for rows, x_sum, y_sum in groups)
    total = sum(group[1] for group in groups)
    values = read_text(f"site,x,y\n{text}Kaikki,{total},\n").columns["x"]
    assert (len(values), sum(values)) == (6000, total)


@pytest.mark.parametrize("scale", [3, 300, 30_000])
def test_running_sum_of_signed_values_is_not_a_subtotal(read_text, scale):
    generator = random.Random(scale)
    text = "".join(f"site {index},{generator.randint(-scale, scale)}\n" for index in range(20_000))
    assert len(read_text(f"site,x\n{text}").table) == 20_000


@pytest.mark.parametrize(
    "row_format", ["bucket {size},{size},{double}", "sort,{size},7", "{size},{seconds},"]
)
def test_doubling_series_is_not_a_total(read_text, row_format):
    rows = [row_format.format(size=2**i, double=2 ** (i + 1), seconds=2**i / 1000) for i in range(31)]
    assert len(read_text("\n".join(["a,b,c", *rows, ""])).table) == 31


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (f"Unit,,Euro\n\nTIME,2019,2020\nGEO,,\n{ROWS}", ["TIME GEO", "2019", "2020"]),
        (
            f"Book,,\n,,Long\n,,run\n,Broad,price\n,share,level\nsite,index,index\n{ROWS}",
            ["site", "Broad share index", "Long run price level index"],
        ),
        (
            f"Book,,Long\nEdition 2,,run\n,,real\n,Broad,price\n,share,level\nsite,index,index\n{ROWS}",
            ["site", "Broad share index", "Long run real price level index"],
        ),
        (f"Bank,,Page 1\n****,****,****\nsite,x,y\n****,****,****\n{ROWS}", ["site", "x", "y"]),
        (
            "Title,Prices\nSeries,D7\nUnit,%\nSource,MM2\nReleased,17 Jan 2024\nNotes,\n"
            + format_rows(30, "19{0:02} Q1,{1}\n")[0],
            ["column1", "column2"],
        ),
        (
            "TITLE\tA\nXUNITS\tNM\nFIRSTX\t0\nLASTX\t29\nNPOINTS\t30\nXYDATA\n"
            + format_rows(30, "{0}\t{1}\n")[0],
            ["column1", "column2"],
        ),
        (f"name,x\n{ROWS}", ["name", "x", "column3"]),
        (f"x,y\n{ROWS}", ["column1", "x", "y"]),
        ('site,x,"y\n' + "\t\ta\n" * 200 + f'"\n{ROWS}', ["site", "x", "y" + " a" * 200]),
        (
            "Read at 9 each day by the staff\n  year   max t   rain\n          degC     mm\n"
            + format_rows(30, "  {2}     {1}   {0:4}\n")[0],
            ["year", "max t degC", "rain mm"],
        ),
    ],
    ids=range(10),
)
def test_header_gives_expected_names(read_text, text, names):
    table = read_text(text).table
    assert (table.column_names, len(table)) == (names, 30)


@pytest.mark.parametrize("index", [0, 15, 30])
@pytest.mark.parametrize("line", ["pending,,", "pending", "Not measured,,", "TBD,,"])
def test_row_with_only_a_placeholder_is_kept(read_text, index, line):
    lines = format_rows(30, "{0},{1},{2}\n")[0].splitlines()
    lines.insert(index, line)
    unparsed = read_text("\n".join(["id,x,y", *lines, ""])).columns["id_unparsed"]
    assert unparsed == [line.rstrip(",") if row == index else None for row in range(31)]


@pytest.mark.parametrize(
    "titles",
    [("Men,,", "Women,,"), ("Men", "Women"), ("\nMen,,", "\nMen,,"), ("Run 1,,", "Run 2,,")],
)
def test_section_titles_in_a_numeric_column_are_skipped(read_text, titles):
    rows = format_rows(10, "{0},{1},{2}\n")[0]
    table = read_text("id,x,y\n" + "".join(f"{title}\n{rows}" for title in titles)).table
    assert (table.column_names, len(table)) == (["id", "x", "y"], 20)


def test_short_text_table_counts_as_a_table(read_text):
    glossary = "name,unit,meaning\nsite,none,Station\nx,m,Easting\ny,m,Northing\n"
    text = f"{glossary}\nsite,x,y\n{ROWS}"
    loaded = read_text(text)
    assert len(loaded.table) == 30
    assert "Read table 2" in loaded.notes
    assert read_text(text, table_number=1).columns["name"] == ["site", "x", "y"]
    assert read_text(f"{glossary}\nsite,x,y\na,1,2\nb,3,4\n").columns["name"] == ["site", "x", "y"]


def test_repeated_header_continues_the_table(read_text):
    section = f"site,x,y\n{ROWS}Razem,{X_SUM},{Y_SUM}\nSource: made up\n"
    assert len(read_text(f"{section}\nNorth\n{section}").table) == 60


@pytest.mark.usefixtures("small_chunks")
def test_first_subtotal_is_found_after_any_number_of_rows(read_text):
    groups = [format_rows(25_000, seed=seed) for seed in range(2)]
    text = "".join(f"{rows}Välisumma,{x_sum},{y_sum}\n" for rows, x_sum, y_sum in groups)
    assert len(read_text(f"site,x,y\n{text}{ROWS * 400}").table) == 62_000


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("row_count", [50, 5000])
def test_final_statistics_are_skipped_at_any_size(read_text, row_count):
    rows, x_sum, y_sum = format_rows(row_count)
    footer = f"Mean,{x_sum / row_count:.2f},{y_sum / row_count:.2f}\nCount,{row_count},{row_count}\n"
    assert len(read_text(f"site,x,y\n{rows}{footer}").table) == row_count


def test_blank_line_in_a_single_column_is_null(read_text):
    assert read_text("x\n\n1\n\n\n2\n\n").columns == {"x": [None, 1, None, None, 2, None]}
    assert read_text("x\na\n\nb\n").columns == {"x": ["a", None, "b"]}
