"""Parse database URLs here instead of in a driver, whose error message could contain the password."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from ptreedb.common.messages import format_list, make_unknown_name_error
from ptreedb.errors import LoadError

CONNECT_TIMEOUT_SECONDS = 10
HOST_AND_PORT = re.compile(r"(?P<name>\[[^\[\]]*\]|[^:\[\]]*)(?::(?P<port>[0-9]{0,5}))?")
ESCAPING_HINT = "In a name or a password, write @ as %40, / as %2F, ? as %3F, & as %26 and % as %25."
SYSTEMS = {
    "postgresql": "postgresql",
    "postgres": "postgresql",
    "mysql": "mysql",
    "mariadb": "mysql",
    "sqlite": "sqlite",
    "duckdb": "duckdb",
}


@dataclass(frozen=True)
class ServerAddress:
    """A server's address. `settings` has the host, port, user, password and query parameters that the URL sets."""

    database: str | None
    settings: dict[str, str] = field(repr=False)
    may_contain_password: bool = False  # Whether the name of a setting may be part of an unescaped password.

    def check_settings(self, system: str, known_names: Collection[str]) -> None:
        """Refuse a setting that is not in `known_names`."""
        for name in self.settings:
            if name in known_names:
                continue
            if self.may_contain_password:
                raise LoadError(
                    f"The URL has an unknown {system} setting. Choose from {format_list(known_names)}. {ESCAPING_HINT}"
                )
            raise make_unknown_name_error(f"{system} setting", name, known_names)


def parse_url(url: str) -> tuple[str, Path | ServerAddress]:
    """Return the database system, and the file or server. As in SQLAlchemy, `sqlite:///a.db` is a relative path."""
    scheme, _, remainder = url.partition("://")
    system = SYSTEMS.get(re.sub(r"^jdbc:|\+.*", "", scheme.lower()))
    if system is None:
        raise LoadError(
            f"{scheme}:// cannot be read. Download the file first, or use a postgresql:// or mysql:// URL."
        )
    if system in ("sqlite", "duckdb"):
        return system, Path(os.path.expanduser(remainder.removeprefix("/")))  # noqa: PTH111 (Path can raise.)
    try:
        return system, _parse_address(remainder)
    except ValueError:
        raise LoadError(
            f"The URL should be like {system}://user@host:port/database. {ESCAPING_HINT}"
        ) from None


def _parse_address(text: str) -> ServerAddress:
    """Parse `user:password@host:port,host:port/database?name=value&...`, in which every part is optional."""
    location, _, query = text.partition("?")
    authority, _, database = location.partition("/")
    user_info, _, host_list = authority.rpartition("@")
    user, _, password = user_info.partition(":")
    hosts = [match for host in host_list.split(",") if (match := HOST_AND_PORT.fullmatch(host))]
    # An @ in the path means that the password ended early, and its remainder would be shown as a name.
    if len(hosts) <= host_list.count(",") or "@" in database or re.search(r"\0|%00", text):
        raise ValueError
    settings = {
        "host": ",".join(host["name"].strip("[]") for host in hosts),
        "port": ",".join(host["port"] or "" for host in hosts),
        "user": user,
        "password": password,
    } | dict(setting.split("=", 1) for setting in query.split("&") if setting)
    decode = partial(unquote, errors="surrogateescape")
    return ServerAddress(
        decode(database) or None,
        {decode(name): decode(value) for name, value in settings.items() if value},
        may_contain_password="@" in query or "password=" in query.lower(),
    )
