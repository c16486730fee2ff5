"""SQL in DuckDB's dialect, with filters, aggregates and table functions pushed down to P-trees.

session     entry point; creates one `StatementContext` per statement
parser/     tokens, syntax check, parameters, table references and sqlglot syntax trees
statements/ dispatch by statement type; DDL, DML and COPY
planner/    the initial `Plan` of a query, and the predicates and aggregates that P-trees support
optimizer/  rewrite rules that push work down from DuckDB to P-trees
executor/   runs a plan; formats it for EXPLAIN
plan_cache  reuses aggregate plans for statements that differ only in their constants
"""

from ptreedb.sql.parser.script import is_blank, is_complete
from ptreedb.sql.parser.tokens import TokenizedSql
from ptreedb.sql.result import StatementResult
from ptreedb.sql.session import Session
from ptreedb.sql.table_functions import FUNCTION_OPTIONS

__all__ = ["FUNCTION_OPTIONS", "Session", "StatementResult", "TokenizedSql", "is_blank", "is_complete"]
