"""SQL text as tokens with offsets, so that a statement can be sliced and edited without being reformatted.

DuckDB derives result column names from the original text, which sqlglot's generator does not preserve. The
planner therefore reads sqlglot's tree and applies its edits to the text.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import Literal, NamedTuple

import duckdb

from ptreedb.common.identifiers import fold_identifier

TokenKind = Literal["word", "quoted", "string", "number", "parameter", "symbol"]
Edit = tuple[range, str]  # A token span and its replacement. An empty span is an insertion.

OPENING_BRACKETS, CLOSING_BRACKETS = {"(", "[", "{"}, {")", "]", "}"}
UNICODE_SPACE = re.compile("[\u00a0\u2000-\u200f\u202f\u205f\u2060\u3000\ufeff]")
TOKEN_KINDS: dict[object, TokenKind] = {
    duckdb.token_type.identifier: "word",
    duckdb.token_type.keyword: "word",
    duckdb.token_type.string_const: "string",
    duckdb.token_type.numeric_const: "number",
    duckdb.token_type.operator: "symbol",
}


class Token(NamedTuple):
    kind: TokenKind
    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def name(self) -> str | None:
        """The token as an unquoted identifier; None if it cannot be one."""
        quote = self.text[0]
        if quote in "'\"":
            return self.text[1:-1].replace(quote * 2, quote)
        return self.text if self.kind == "word" else None


class TokenizedSql:
    """A statement or a fragment of one. Positions and spans are token indexes. Comments are not tokens."""

    def __init__(self, sql: str, tokens: list[Token] | None = None) -> None:
        self.sql = sql
        self.tokens = list(_tokenize(sql)) if tokens is None else tokens
        self._words = [
            text if kind == "symbol" else fold_identifier(text) if kind == "word" else ""
            for kind, text, _ in self.tokens
        ]
        for position, word in enumerate(self._words, 1):
            if (
                word in (".", "as")
                and self.get_word(position).isalpha()
                and self.get_word(position + 1) != "("
            ):
                self._words[position] = ""

    def __len__(self) -> int:
        return len(self.tokens)

    def get_word(self, position: int) -> str:
        """Return the folded keyword, identifier or symbol at `position`; "" for other tokens or out of range.

        A word after a dot or AS is also "", so that `t.from` and `AS limit` do not start a clause.
        """
        return self._words[position] if 0 <= position < len(self._words) else ""

    def matches_keywords(self, position: int, keywords: str) -> bool:
        """Whether the space-separated `keywords` start at `position`."""
        return all(self.get_word(position + offset) == word for offset, word in enumerate(keywords.split()))

    @cached_property
    def words(self) -> set[str]:
        """The results of `get_word` at every position."""
        return set(self._words)

    @cached_property
    def names(self) -> set[str]:
        """Every token that could be an identifier, folded."""
        return {fold_identifier(name) for token in self.tokens if (name := token.name) is not None}

    @cached_property
    def positions_by_offset(self) -> dict[int, int]:
        """The position of each token, by its character offset."""
        return {token.start: position for position, token in enumerate(self.tokens)}

    @cached_property
    def closing_brackets(self) -> dict[int, int]:
        """The position of the closing bracket for each opening bracket. Brackets must be balanced."""
        closing_positions, stack = {}, []
        for position, word in enumerate(self._words):
            if word in OPENING_BRACKETS:
                stack.append(position)
            elif word in CLOSING_BRACKETS:
                closing_positions[stack.pop()] = position
        return closing_positions

    def get_bracket_span(self, bracket: int) -> range:
        """Return the tokens between the opening `bracket` and its closing bracket."""
        return range(bracket + 1, self.closing_brackets[bracket])

    def iterate_top_level(self, span: range) -> Iterator[int]:
        """Yield the positions in `span` outside brackets, and that of each outermost opening bracket."""
        position = span.start
        while position < span.stop:
            yield position
            position = self.closing_brackets.get(position, position) + 1

    def find_keyword(self, words: Collection[str], start: int = 0) -> int:
        """Return the first top-level position from `start` with one of `words`; `len(self)` if there is none.

        The FROM of the operator IS DISTINCT FROM does not count.
        """
        return next(
            (
                position
                for position in self.iterate_top_level(range(start, len(self)))
                if self._words[position] in words and not self.matches_keywords(position - 1, "distinct from")
            ),
            len(self),
        )

    def split_span(self, span: range, separator: str = ",") -> list[range]:
        """Split `span` at each top-level `separator`, omitting empty spans."""
        separators = [
            position for position in self.iterate_top_level(span) if self._words[position] == separator
        ]
        parts = map(
            range,
            [span.start, *(position + 1 for position in separators)],
            [*separators, span.stop],
            strict=True,
        )
        return [part for part in parts if part]

    def get_source(self, span: range) -> str:
        """Return the original text of `span`."""
        return self.sql[self.tokens[span.start].start : self.tokens[span.stop - 1].end] if span else ""

    def get_source_from(self, start: int) -> str:
        """Return the original text from token `start` to the end."""
        return self.get_source(range(start, len(self)))

    def extract_span(self, span: range) -> TokenizedSql:
        """Return the tokens in the non-empty `span` as a Text, without tokenizing them again."""
        sql, tokens = self.get_source(span), self.tokens[span.start : span.stop]
        if offset := tokens[0].start:
            tokens = [Token(kind, text, start - offset) for kind, text, start in tokens]
        return self if sql == self.sql else TokenizedSql(sql, tokens)

    def apply_edits(self, edits: Iterable[Edit]) -> TokenizedSql:
        """Return the text with each span of `edits` replaced. The spans must not overlap."""
        fragments, copied_length = [], 0
        for span, replacement in sorted(edits, key=lambda edit: (edit[0].start, edit[0].stop)):
            previous_end = self.tokens[span.start - 1].end if span.start else 0
            start = self.tokens[span.start].start if span else previous_end
            fragments += [self.sql[copied_length:start], replacement]
            copied_length = self.tokens[span.stop - 1].end if span else start
        return TokenizedSql("".join(fragments) + self.sql[copied_length:]) if fragments else self


def _tokenize(sql: str) -> Iterator[Token]:
    # DuckDB returns byte offsets, so each non-ASCII character is replaced by one byte.
    ascii_sql = sql if sql.isascii() else re.sub(r"[^\x00-\x7f]", "_", UNICODE_SPACE.sub(" ", sql))
    raw_tokens = duckdb.tokenize(ascii_sql)
    ends = [start for start, _ in raw_tokens[1:]] + [len(sql)]
    sigil = None  # DuckDB tokenizes `$` or `?` separately from the parameter name.
    for (start, type_), end in zip(raw_tokens, ends, strict=False):
        kind = TOKEN_KINDS.get(type_)
        text = sql[start : start + len(ascii_sql[start:end].rstrip())]
        if sigil and start == sigil.end and (kind == "number" or (kind == "word" and sigil.text == "$")):
            yield Token("parameter", sigil.text + text, sigil.start)
            sigil = None
            continue
        if sigil:
            yield sigil
            sigil = None
        if text in ("$", "?"):
            sigil = Token("parameter", text, start)
        elif kind:
            yield Token("quoted" if text[0] == '"' else kind, text, start)
    if sigil:
        yield sigil
