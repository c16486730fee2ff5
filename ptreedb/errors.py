"""User-facing exceptions, in the hierarchy of PEP 249. Each message is one line with the cause and the remedy."""

from ptreedb.common.passwords import redact_passwords


class Error(Exception):
    """The base class of all user-facing errors. Any password in the message is redacted."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact_passwords(arg) if isinstance(arg, str) else arg for arg in args))


class Warning(Exception):
    """Defined by PEP 249. Never raised: warnings are returned as notes."""


class InterfaceError(Error):
    """A cursor is used after it was closed, or before a query was executed."""


class DatabaseError(Error):
    """The base class of QueryError, LoadError and StorageError."""


class ProgrammingError(DatabaseError):
    """The PEP 249 base class of QueryError."""


class DataError(DatabaseError):
    """The PEP 249 base class of LoadError."""


class OperationalError(DatabaseError):
    """The PEP 249 base class of StorageError."""


class IntegrityError(DatabaseError):
    """Defined by PEP 249. Never raised: tables have no constraints."""


class InternalError(DatabaseError):
    """Defined by PEP 249. Never raised."""


class NotSupportedError(DatabaseError):
    """Defined by PEP 249. Never raised: an unsupported statement is a QueryError."""


class QueryError(ProgrammingError):
    """A statement, name or option is invalid."""


class LoadError(DataError):
    """A source cannot be read, or contains data that cannot be stored."""


class StorageError(OperationalError):
    """A database directory cannot be opened, read or written."""


class MemoryLimitError(QueryError):
    """A query needs more memory than `memory_limit` allows."""
