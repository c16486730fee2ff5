"""The examples of README.md and docs/*.md, run as a reader would run them.

Each page runs from top to bottom in its own directory, with copies of examples/, queries/ and ingest/.

python    runs, in one namespace for the page
pycon     is a doctest, in the same namespace
sql       runs on the database shop.ptree, which starts empty
sh        runs, and must succeed
console   each `$ command` runs, and any lines under it must be what it printed
output    must be what the block before it printed

In expected text, `...` matches anything and all whitespace runs are equivalent. A block under the line
`<!-- not run: reason -->` is skipped.
"""

import doctest
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

import ptreedb
from tests.support.cli import run_cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
DOCUMENTED_MODULES = [
    "ptreedb",
    "ptreedb.api.database",
    "ptreedb.api.result",
    "ptreedb.api.column",
    "ptreedb.api.table",
    "ptreedb.sklearn",
    "ptreedb.api.functions",
]
DOCTEST_FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE

BLOCK = re.compile(
    r"^(?P<skip><!-- not run: .+ -->\s*)?^(?P<indent> *)```(?P<language>\w*)\n(?P<code>(?s:.*?))^ *```$", re.M
)
SHELL_SYNTAX = re.compile(r"[|&;<>$`*~#\n]")
QUOTED = re.compile(r"""'[^']*'|"[^"$`]*\"""")


class PageRunner:
    """Runs the blocks of one page. Each language has a method of its name, which returns the block's output."""

    def __init__(self, capture):
        self.capture, self.namespace = capture, {"__name__": "__main__"}

    def python(self, code):
        self.capture.readouterr()
        exec(code, self.namespace)
        return self.capture.readouterr().out

    def pycon(self, code):
        test = doctest.DocTestParser().get_doctest(code, {}, "example", None, 0)
        test.globs, failures = self.namespace, []
        doctest.DocTestRunner(verbose=False, optionflags=DOCTEST_FLAGS).run(
            test, out=failures.append, clear_globs=False
        )
        assert not failures, "".join(failures)

    def sql(self, code):
        with ptreedb.connect("shop.ptree") as db:
            return db.sql(code).to_text()

    def sh(self, code):
        lines = [
            re.sub(r"\s+# [^'\"]*$", "", line) for line in code.replace("\\\n", " ").strip().splitlines()
        ]
        if all(
            line.startswith("ptreedb ") and not SHELL_SYNTAX.search(QUOTED.sub("", line)) for line in lines
        ):
            return "".join(run_cli(*shlex.split(line)[1:]).succeeded().out for line in lines)
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        command = ["bash", "-e", "-o", "pipefail", "-c", code]
        process = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | {"PATH": path}, input=""
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    def console(self, code):
        for entry in re.split(r"^\$ ", code.replace("\\\n", " "), flags=re.M)[1:]:
            command, _, expected = entry.partition("\n")
            printed = self.sh(command)
            if expected.strip():
                assert_matches(expected, printed)

    def read(self, text):
        printed = None
        for block in BLOCK.finditer(text):
            code = re.sub(f"^{block['indent']}", "", block["code"], flags=re.M)
            try:
                if block["skip"]:
                    printed = None
                elif block["language"] == "output" and printed is not None:
                    assert_matches(code, printed)
                elif block["language"] in ("python", "pycon", "sql", "sh", "console"):
                    printed = getattr(self, block["language"])(code)
            except Exception as error:
                error.add_note(f"In the block at line {text.count(chr(10), 0, block.start('code'))}:\n{code}")
                raise


def assert_matches(expected, printed):
    assert doctest.OutputChecker().check_output(expected, printed, DOCTEST_FLAGS), f"It printed:\n{printed}"


@pytest.fixture
def page(tmp_path, monkeypatch, capsys):
    for directory in ("examples", "queries", "ingest"):
        if (ROOT / directory).is_dir():
            shutil.copytree(ROOT / directory, tmp_path / directory)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    return PageRunner(capsys)


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_examples_run(path, page):
    page.read(path.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    "text",
    [
        "```python\nprint(1)\n```\n```output\n2\n```",
        "```pycon\n>>> 1\n2\n```",
        "```sql\nFROM nowhere\n```",
        "```sh\nfalse | true\n```",
        "```console\n$ ptreedb --version\nsomething else\n```",
    ],
)
def test_incorrect_example_fails(text, page):
    with pytest.raises((AssertionError, ptreedb.Error)):
        page.read(text)


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_link_targets_exist(path):
    prose = BLOCK.sub("", path.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!\w+:|#)([^)#\s]+)", prose)
    assert [target for target in targets if not (path.parent / target).exists()] == []


@pytest.mark.parametrize("name", DOCUMENTED_MODULES)
def test_docstring_examples_run(name):
    outcome = doctest.testmod(pytest.importorskip(name), optionflags=DOCTEST_FLAGS)
    assert outcome.attempted
    assert not outcome.failed
