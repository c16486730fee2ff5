import traceback

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import ptreedb
from ptreedb.common.passwords import redact_passwords

# None of these has a supported server's scheme, so loading one connects to nothing.
SOURCES = [
    "password={} host=127.0.0.1 user=u",
    "host=127.0.0.1 password = {}",
    "host=127.0.0.1 password='{}' user=u",
    'Data Source=127.0.0.1;Password="{}"',
    "Server=127.0.0.1;Uid=u;Pwd={};",
    "Driver=x;PWD={{{}}};Server=127.0.0.1",
    "PGPASSWORD={}",
    "postgresql//u:{}@127.0.0.1/d",
    "postgresql:/u:{}@127.0.0.1/d",
    "postgresql:u:{}@127.0.0.1/d",
    "u:{}@tcp(127.0.0.1)/d",
    "jdbc:oracle:thin:u/{}@127.0.0.1",
    "127.0.0.1/d?user=u&password={}&sslmode=require",
    "sqlite+pysqlcipher://:{}@/missing.db",
    '{{"user": "u", "password": "{}"}}',
]
URLS = ["postgresql://u:{}@127.0.0.1/d", "mysql://u@127.0.0.1/d?password={}"]
PASSWORDS = st.text("ab1 &;=@:/?#%,.()[]{}'\"\\€", max_size=6).map(lambda middle: f"Hunter{middle}Secret")


def quote_literal(text):
    return "'" + text.replace("'", "''") + "'"


def assert_masked(text):
    assert "Hunter" not in text
    assert "Secret" not in text


@pytest.mark.parametrize("template", SOURCES + URLS)
@given(password=PASSWORDS)
@example(password="Hunter\\':Secret")
def test_password_is_masked_in_a_source_and_in_a_statement(template, password):
    source = template.format(password)
    assert_masked(redact_passwords(source))
    assert_masked(redact_passwords(f"FROM source({quote_literal(source)}, table => 'orders');"))


@pytest.mark.parametrize("template", SOURCES)
def test_error_and_plan_do_not_show_the_password(template):
    db, source = ptreedb.connect(), template.format("Hunter. &;Secret")
    for call in (lambda: db.load("t", source), lambda: db.sql("FROM source(?)", [source]).arrow()):
        with pytest.raises(ptreedb.Error, match="Check") as caught:
            call()
        assert_masked("".join(traceback.format_exception(caught.value, limit=0)))
    assert_masked(db.sql("EXPLAIN FROM source(?)", [source]).to_text())
    assert_masked(db.sql(f"EXPLAIN SELECT 1 FROM {quote_literal(source)}").to_text())


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("FROM source('password=a b', table => 't');", "FROM source('password=***', table => 't');"),
        ("FROM source('x?password=' || 'a', table => 't')", "FROM source('x?password=***', table => 't')"),
        (
            "FROM source('x', password => 'a', table => 't')",
            "FROM source('x', password => ***, table => 't')",
        ),
        ("CREATE SECRET (PASSWORD 'a', USER 'u')", "CREATE SECRET (PASSWORD ***, USER 'u')"),
    ],
)
def test_masking_keeps_the_rest_of_a_statement(statement, expected):
    assert redact_passwords(statement) == redact_passwords(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "SELECT password, x::INT FROM t WHERE a = '12:30' AND t.password = 'x' AND email = 'a@b.org'",
        "Column 'password': 1 cell marked 'n/a' read as NULL.",
        r"C:\data\a@b.csv",
        "runs/pass=1/a.csv",
    ],
)
def test_text_without_a_credential_is_unchanged(text):
    assert redact_passwords(text) == text


@pytest.mark.parametrize(
    "call",
    [
        lambda db, url: db[url],
        lambda db, url: db.drop(url),
        lambda db, url: db["t"][url],
        lambda db, url: db["t"].outliers(url),
        lambda db, url: db["t"].outliers(k=url),
        lambda db, url: db["t"].outliers(columns=[url]),
        lambda db, url: db["t"].rows().save(url),
        lambda db, url: ptreedb.outliers("db", table=url),
        lambda db, url: ptreedb.connect([url]),
        lambda db, url: ptreedb.connect(memory_limit=url),
    ],
)
def test_url_passed_as_another_argument_is_masked(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    db = ptreedb.connect("db")
    db.load("t", {"x": [1, 2, 4]})
    with pytest.raises(ptreedb.Error) as raised:
        call(db, f"postgresql://u:{'Hunter' * 20}Secret@127.0.0.1/d")
    assert_masked(repr(raised.value))
