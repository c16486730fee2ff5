"""Mask the passwords of URLs and connection strings in text that is shown or stored.

The text may be a source, a SQL statement or a message that quotes one. A password that was not escaped can contain
any character, so where its end is ambiguous, the longer candidate is masked.
"""

import re

MASK = "***"
_KEY = r"(?:password|passwd|passphrase|pwd)\d?"
_USER_INFO = re.compile(
    r"""
      (\b[a-z][\w+]+ (?::/+|//+|:\\+) [^\s:/]*:) (?:.*|[^']*) (?=@)   # scheme://user:password@, or a typo of it
    | (\A [a-z_][\w.%+@-]*:) (?![\s:\\]|//) .+ (?=@)                  # user:password@ as the whole text
    | ((?<![\w.%+@:-]) [a-z_][\w.%+@-]*:) (?![\s:\\]|//) (?:''|'(?=\w)|[^'\n])+ (?=@)   # or within one literal
    """,
    re.IGNORECASE | re.VERBOSE,
)
_SQL_ARGUMENT = re.compile(
    rf"({_KEY}(?:\s*(?:=>|:=)\s*|\s+(?=')))(?:'(?:''|[^'])*'?|[^\s,)]+)", re.IGNORECASE
)
_SETTING_KEY = re.compile(
    rf"""(?:{_KEY}|(?<![\w/\\])pass)\s*(?:=(?!>)|%3D)[ \t]*|{_KEY}["']?\s*:\s*(?=["'])|--{_KEY}\s+""",
    re.IGNORECASE,
)
_SQL_COMPARISON = re.compile(r"\b(?:where|and|or|not|on|when|having)[\s(]+[\w.]*$", re.IGNORECASE)
_QUOTED_VALUE = r"""(?:''.+?''|'(?:\\.|[^'])*'|"(?:\\.|[^"])*"|\{(?:\}\}|[^}])*\})"""
# Only a known key ends a value: after any other, the delimiter may be part of the password.
_NEXT_SETTING = (
    r"[&;\s]+(?:host|hostaddr|server|port|user|user id|username|uid|dbname|database|driver|charset|options"
    r"|application_name|connect_timeout|unix_socket|sslmode|ssl_ca|ssl_cert|ssl_key)\s*="
)


def redact_passwords(text: str) -> str:
    """Return `text` with the password of each URL and connection string replaced by `MASK`."""
    text = _USER_INFO.sub(rf"\1\2\3{MASK}", text)
    text = _SQL_ARGUMENT.sub(rf"\1{MASK}", text)
    position = 0
    while key := _SETTING_KEY.search(text, position):
        position = key.end()
        quote = next((quote for quote in "'\"" if text.count(quote, 0, position) % 2), None)
        if quote or not _SQL_COMPARISON.search(text, 0, key.start()):
            text = text[:position] + _mask_value(text[position:], quote)
    return text


def _mask_value(text: str, enclosing_quote: str | None) -> str:
    """Mask the value at the start of `text`, which is inside a literal if `enclosing_quote` is given."""
    if quote := enclosing_quote:
        character = rf"(?:\\?{quote}{quote}|\\{quote}|(?s:.))"
        end = rf"{quote}(?!\s*\|\|)(?:[\s,;:.)\]]|\Z)|\Z"
    else:
        character, end = ".", r"\n|\Z"
    pattern = rf"{_QUOTED_VALUE}?(?>{character})*?(?={_NEXT_SETTING}|{end})"
    return re.sub(rf"\A{pattern}", MASK, text, count=1, flags=re.IGNORECASE)
