"""BEGIN, COMMIT and ROLLBACK. A transaction belongs to the thread that began it."""

from ptreedb.errors import QueryError
from ptreedb.sql.context import StatementContext
from ptreedb.sql.parser.tokens import TokenizedSql
from ptreedb.sql.result import StatementResult, build_empty_result

BEGIN_KEYWORDS, COMMIT_KEYWORDS, ROLLBACK_KEYWORDS = (
    {"begin", "start"},
    {"commit", "end"},
    {"rollback", "abort"},
)


def execute_begin(text: TokenizedSql, context: StatementContext) -> StatementResult:
    if "only" in text.words:
        raise QueryError("BEGIN does not support READ ONLY. Use BEGIN, or connect with read_only=True.")
    context.store.begin()
    return build_empty_result()


def execute_commit(text: TokenizedSql, context: StatementContext) -> StatementResult:
    context.store.commit()
    return build_empty_result()


def execute_rollback(text: TokenizedSql, context: StatementContext) -> StatementResult:
    if not context.store.in_transaction:  # Not an error, because a failed script has already rolled back.
        return build_empty_result(["No transaction is active, so ROLLBACK changed nothing."])
    context.store.rollback()
    return build_empty_result()
