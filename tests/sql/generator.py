"""Generate random statements over random tables.

The structure and the constants use separate random generators, so that a statement can be repeated with new
constants to exercise the plan cache.
"""

import math
import re
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal

import pyarrow as pa

from ptreedb.common.identifiers import quote_identifier, quote_string
from tests.sql.tables import TEXTS

BOUNDARY_NUMBERS = [
    0,
    1,
    -1,
    13,
    255,
    256,
    2**31,
    2**53,
    2**53 + 1,
    2**63 - 1,
    2**63,
    -(2**63),
    2**64,
    10**30,
    10**39,
]
JOINS = ["JOIN", "JOIN", "LEFT JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN", "SEMI JOIN", "ANTI JOIN"]
DISPERSION_AGGREGATES = ["stddev", "stddev_samp", "stddev_pop", "var_pop", "variance"]


class StatementGenerator:
    """Generates one statement. `tables` maps each table name to its columns."""

    def __init__(self, structure_rng, constant_rng, tables):
        self.structure_rng, self.constant_rng, self.tables = structure_rng, constant_rng, tables
        self.parameters = []
        self.marker = structure_rng.choice([None, None, None, "?", "$"])
        self.is_ordered = False

    def generate_statement(self):
        sql = self.generate_sql()
        # Fragments are generated out of order, so positional parameters are ordered here.
        if self.marker == "?":
            self.parameters = [self.parameters[int(number) - 1] for number in re.findall(r"\$(\d+)", sql)]
            return re.sub(r"\$\d+", "?", sql), self.parameters
        used = sorted({int(number) for number in re.findall(r"\$(\d+)", sql)})
        return re.sub(r"\$(\d+)", r"$p\1", sql), {
            f"p{number}": self.parameters[number - 1] for number in used
        }

    def generate_sql(self):
        kinds = (
            [self.generate_aggregate_query] * 6
            + [self.generate_grouped_query] * 4
            + [self.generate_scan_query] * 4
            + [self.generate_join_query] * 3
            + [self.generate_nested_query] * 3
        )
        return self.generate_write() if self.draw_boolean(0.015) else self.choose(kinds)()

    def choose(self, choices):
        return self.structure_rng.choice(choices)

    def draw_boolean(self, probability):
        return self.structure_rng.random() < probability

    def format_name(self, name):
        name = self.choose([name, name, re.sub("[a-zA-Z]", lambda letter: letter[0].swapcase(), name)])
        return (
            name
            if name.isidentifier() and name.lower() != "select" and self.draw_boolean(0.8)
            else quote_identifier(name)
        )

    def generate_source(self, name=None, alias=None, allows_subquery=False):
        """Return a FROM item and its scope: a (qualifier, column) pair for each column."""
        name = name or self.choose(list(self.tables))
        alias = alias or self.choose([None, None, None, "s", "a"])
        if allows_subquery and self.draw_boolean(0.12):
            alias, condition = (
                alias or "s",
                self.generate_where([(name, column) for column in self.tables[name]]),
            )
            text = f"({self.choose(['', 'SELECT * '])}FROM {self.format_name(name)}{condition}) AS {alias}"
        else:
            text = self.format_name(name) + (f"{self.choose([' AS ', ' '])}{alias}" if alias else "")
        return text, [(alias or name, column) for column in self.tables[name]]

    def generate_column(self, scope, families=None):
        choices = [pair for pair in scope if not families or pair[1].family in families] or scope
        table, column = self.choose(choices)
        is_shared = sum(other.name == column.name for _, other in scope) > 1
        prefix = f"{self.format_name(table)}." if self.draw_boolean(0.97 if is_shared else 0.15) else ""
        return prefix + self.format_name(column.name), column

    # Constants

    def generate_constant(self, column):
        if self.draw_boolean(0.03):
            return self.format_value(None)
        family = column.family if self.draw_boolean(0.98) else self.choose(["number", "text", "boolean"])
        base_value = self.constant_rng.choice(column.pool) if family == column.family else 1
        return getattr(self, f"generate_{family}")(base_value)

    def format_value(self, value, text=None):
        if self.marker and self.draw_boolean(0.7):
            self.parameters.append(value)
            return f"${len(self.parameters)}"
        return text or (
            quote_string(value) if isinstance(value, str) else "NULL" if value is None else str(value)
        )

    def generate_boolean(self, base_value):
        return self.format_value(self.constant_rng.random() < 0.5)

    def generate_text(self, base_value):
        return self.format_value(
            self.constant_rng.choice(
                [str(base_value), str(base_value), f"{base_value}a", *self.constant_rng.sample(TEXTS, 1)]
            )
        )

    def generate_number(self, base_value):
        draw = self.constant_rng
        if not math.isfinite(base_value) or self.draw_boolean(0.02):
            name = draw.choice(["nan", "inf", "-inf"])
            return self.format_value(float(name), f"'{name}'::DOUBLE")
        base_value = Decimal(repr(base_value)) if isinstance(base_value, float) else Decimal(base_value)
        base_value = base_value if 1e-9 < abs(base_value) < 1e38 else Decimal(0)
        base_value += draw.choice([0, 0, 0, 0, 1, -1, Decimal("0.5"), Decimal("-0.001"), Decimal("1e-17")])
        match self.choose(["integer", "integer", "decimal", "decimal", "decimal", "double", "boundary"]):
            case "integer":
                return self.format_value(int(base_value))
            case "boundary":
                return self.format_value(draw.choice(BOUNDARY_NUMBERS))
            case "double":
                return self.format_value(float(base_value), f"{float(base_value):.17e}")
        return (
            self.format_value(base_value, f"{base_value:f}")
            if self.draw_boolean(0.95)
            else self.format_value(f"{base_value:f}")
        )

    def generate_temporal(self, base_value):
        draw = self.constant_rng
        if isinstance(base_value, time):
            value = base_value.replace(microsecond=draw.choice([base_value.microsecond, 0, 499_999, 500_000]))
            return self.format_value(value, self.choose(["TIME ", ""]) + f"'{value}'")
        timestamp = base_value if isinstance(base_value, datetime) else datetime.combine(base_value, time())
        shifts = [0, 0, 0, 0, 1e-6, -0.5, 0.0005, 3600, 5400, -86_400, 300 * 365 * 86_400]
        timestamp += timedelta(seconds=draw.choice(shifts))
        column_type = (
            "DATE" if type(base_value) is date else "TIMESTAMPTZ" if base_value.tzinfo else "TIMESTAMP"
        )
        kind = self.choose([column_type, column_type, column_type, "DATE", "TIMESTAMP", "TIMESTAMPTZ"])
        if kind == "DATE":
            value = timestamp.date()
        elif kind == "TIMESTAMP" or self.draw_boolean(0.3):
            value = timestamp.replace(tzinfo=None)
        else:
            value = timestamp.replace(tzinfo=UTC).astimezone(
                timezone(timedelta(minutes=draw.choice([0, 120, -330])))
            )
        if self.draw_boolean(0.4):
            return self.format_value(str(value))
        return self.format_value(value, self.choose([f"{kind} '{value}'", f"'{value}'::{kind}"]))

    # Conditions

    def generate_predicate(self, scope):
        name, column = self.generate_column(scope)
        negation = "NOT " * self.draw_boolean(0.25)
        operator = self.choose(["=", "=", "<>", "!=", "<", "<=", ">", ">="])
        if column.family == "text" and self.draw_boolean(0.4):
            return self.generate_text_predicate(name, column, negation, operator)
        match self.choose(
            ["compare"] * 12 + ["mirrored"] * 2 + ["between", "in"] * 4 + ["null"] * 2 + ["other"]
        ):
            case "compare":
                return (
                    name
                    if column.family == "boolean" and self.draw_boolean(0.5)
                    else f"{name} {operator} {self.generate_constant(column)}"
                )
            case "mirrored":
                return f"{self.generate_constant(column)} {operator} {name}"
            case "between":
                return f"{name} {negation}BETWEEN {self.generate_constant(column)} AND {self.generate_constant(column)}"
            case "in":
                listed = ", ".join(
                    self.generate_constant(column) for _ in range(self.structure_rng.randint(1, 4))
                )
                return f"{name} {negation}IN ({listed})"
            case "null":
                return f"{name} IS {negation}NULL"
        return self.choose(
            [
                f"length({name}::VARCHAR) > 2",
                f"{name} = {name}",
                self.choose(["true", "1 = 1", f"1 = {self.constant_rng.randint(0, 1)}"]),
                f"{name} IS DISTINCT FROM {self.generate_constant(column)}",
                f"({name} IS NULL) IS NOT TRUE",
                f"{name} > {self.generate_constant(column)} IS NULL",
                f"{self.format_name(scope[0][0])}.rowid < 9",
                f"{self.format_name(scope[-1][0])}.rowid {negation}IN (3, {self.constant_rng.randint(-1, 70)})",
                f"rowid = {self.constant_rng.randint(0, 20)}",
            ]
        )

    def generate_text_predicate(self, name, column, negation, operator):
        def pattern():
            return self.format_value(self.constant_rng.choice(["%a%", "_", "o%", "%", "a\\b", "%x", "É", ""]))

        def word():
            return self.generate_constant(column)

        start, length = self.structure_rng.randint(-2, 3), self.structure_rng.randint(-1, 3)
        forms = [
            lambda: f"{name} {negation}{self.choose(['LIKE', 'ILIKE'])} {pattern()}",
            lambda: f"{name} {self.choose(['~~', '!~~', '~~*', '!~~*', '^@', '~'])} {pattern()}",
            lambda: f"'Oslo' LIKE {name}",
            lambda: f"{self.choose(['lower', 'ucase', 'trim', 'ltrim'])}({name}) {operator} {word()}",
            lambda: f"{self.choose(['trim', 'rtrim'])}({name}, 'ax') {negation}IN ('', {word()})",
            lambda: f"trim(LEADING 'a' FROM {name}) {operator} {name}",
            lambda: f"{self.choose(['length', 'len', 'strlen', 'char_length'])}({name}) {operator} 2",
            lambda: f"{self.choose(['starts_with', 'ends_with', 'suffix', 'contains'])}({name}, {word()})",
            lambda: f"regexp_matches({name}, '^[ao]'{self.choose(['', ', ' + quote_string('i')])})",
            lambda: f"{self.choose(['left', 'right', 'substr'])}({name}, {start}) {operator} {word()}",
            lambda: f"substring({name}, {start}, {length}) {negation}BETWEEN 'a' AND {word()}",
        ]
        return self.choose(forms)()

    def generate_condition(self, scope, depth=2):
        if depth == 0 or self.draw_boolean(0.45):
            return self.generate_predicate(scope)
        if self.draw_boolean(0.2):
            return (
                f"NOT ({self.generate_condition(scope, depth - 1)})"
                if self.draw_boolean(0.7)
                else f"NOT {self.generate_predicate(scope)}"
            )
        connector = self.choose([" AND ", " AND ", " OR ", " /* or 1 */ and\n"])
        joined = connector.join(self.generate_condition(scope, depth - 1) for _ in range(2))
        return f"({joined})" if self.draw_boolean(0.5) else joined

    def generate_where(self, scope):
        return f" WHERE {self.generate_condition(scope)}" if self.draw_boolean(0.9) else ""

    # Queries

    def generate_aggregate(self, scope):
        any_column, _ = self.generate_column(scope)
        number, column = self.generate_column(scope, ["number"])
        fraction = self.choose(["0", "0.1", "0.25", "0.5", "0.70", "0.99", "1"])
        is_spread_exact = pa.types.is_floating(column.type) or max(map(abs, column.pool)) < 10**5
        calls = [
            "count(*)",
            "COUNT(*)",
            "count(1)",
            f"count({any_column})",
            f"min({any_column})",
            f"Max({any_column})",
        ]
        calls += [
            f"sum({number})",
            f"SUM( {number} )",
            f"sum({self.generate_column(scope, ['number', 'boolean'])[0]})",
        ]
        calls += [
            f"avg({number})",
            f"mean({number})",
            f"median({number})",
            f"quantile_cont({number}, {fraction})",
        ]
        calls += [f"quantile_disc({any_column}, {fraction})"] + [
            f"{self.choose(DISPERSION_AGGREGATES)}({number})"
        ] * is_spread_exact
        others = [
            f"count(DISTINCT {any_column})",
            f"median({any_column})",
            "fsum(1)",
            f"max({any_column}, 2)[2]",
            "count()",
        ]
        call = self.choose(others if self.draw_boolean(0.04) else calls)
        return call + (
            f" FILTER (WHERE {self.generate_condition(scope, 1)})"
            if call[-1] == ")" and self.draw_boolean(0.08)
            else ""
        )

    def generate_alias(self):
        return self.choose([""] * 6 + [" AS n", " AS x", ' AS "Total 1"', " b"])

    def generate_query(self, items, source, rest):
        if self.draw_boolean(0.1):
            return f"FROM {source} SELECT {', '.join(items)}{rest}"
        return f"SELECT {', '.join(items)} FROM {source}{rest}"

    def generate_write(self):
        name = self.choose(list(self.tables))
        source, scope = self.generate_source(name)
        if self.draw_boolean(0.5):
            first, second = self.generate_condition(scope), self.generate_condition(scope)
            return f"DELETE FROM {source} WHERE ({first}) AND ({second})"
        return f"INSERT INTO {self.format_name(name)} SELECT * FROM {source}{self.generate_where(scope)} LIMIT 20"

    def generate_aggregate_query(self):
        source, scope = self.generate_source(allows_subquery=True)
        items = [
            self.generate_aggregate(scope) + self.generate_alias()
            for _ in range(self.structure_rng.randint(1, 3))
        ]
        return self.generate_query(items, source, self.generate_where(scope))

    def generate_grouped_query(self):
        source, scope = self.generate_source(allows_subquery=True)
        keys = [self.generate_column(scope)[0] for _ in range(self.choose([0, 1, 1, 1, 2]))]
        number = self.generate_column(scope, ["number"])[0]
        derived = [
            "count(*) + 1",
            f"sum({number}) // 2",
            f"coalesce(max({number}), 0)",
            "100.0 * count(*) / 7",
            "'c'",
        ]
        derived += [
            f"sum({number}) IS NULL",
            "sum(count(*)) OVER ()",
            f"-sum({number})::DOUBLE",
            "(count(*))",
        ]
        items = [
            self.choose([self.generate_aggregate(scope), self.choose(derived)]) + self.generate_alias()
            for _ in range(2)
        ]
        key_items = [key + self.choose(["", "", "", " AS g", " AS x"]) for key in keys]
        by = self.choose([keys, keys, ["ALL"], [str(index + 1) for index in range(len(keys))]])
        by = self.choose([["g"], [f"ROLLUP ({', '.join(keys)})"]]) if self.draw_boolean(0.05) else by
        rest = self.generate_where(scope) + (f" GROUP BY {', '.join(by)}" if keys else "")
        if self.draw_boolean(0.3):
            rest += " HAVING " + self.choose(
                ["count(*) > 2", f"count({number}) < 9", f"min({number}) > 0", "x IS NOT NULL"]
            )
        if keys and self.draw_boolean(0.5):
            first = self.choose(["", "count(*) DESC, ", f"count({number}), "])
            rest += f" ORDER BY {first}{', '.join(f'{index + 1} DESC' for index in range(len(keys)))}"
            rest += self.choose(["", " LIMIT 2", " LIMIT 3 OFFSET 1"])
            self.is_ordered = True
        return self.generate_query(key_items + items, source, rest)

    def generate_select_items(self, scope):
        table = self.format_name(self.choose(scope)[0])
        name = self.generate_column(scope)[0]
        wide = ["*", "*", f"{table}.*", f"{table}.rowid", f"{table}.rowid", "rowid", "count(*) OVER ()", "1"]
        wide += ["COLUMNS('[ar]')", "#2", f"{table}::VARCHAR", f"* EXCLUDE ({name})", f"{name} IS NULL"]
        count = self.structure_rng.randint(1, 3)
        return [
            self.choose(wide)
            if self.draw_boolean(0.3)
            else self.generate_column(scope)[0] + self.generate_alias()
            for _ in range(count)
        ]

    def generate_scan_query(self):
        source, scope = self.generate_source(allows_subquery=True)
        if self.draw_boolean(0.1):
            return f"FROM {source}{self.generate_where(scope)}"
        self.is_ordered = True  # With no ORDER BY, rows come in the order in which they were loaded.
        limit = self.choose(["", "", " LIMIT 5", " LIMIT 3 OFFSET 2"])
        return self.generate_query(
            self.generate_select_items(scope), source, self.generate_where(scope) + limit
        )

    def generate_join_query(self):
        source, scope = self.generate_source(alias="l")
        for alias in ["r", "m"][: self.choose([1, 1, 1, 2])]:
            table, added = self.generate_source(alias=alias)
            join = self.choose(JOINS)
            on = f"ON l.k = {alias}.k" + (
                f" AND {self.generate_predicate(scope + added)}" if self.draw_boolean(0.2) else ""
            )
            forms = [f" {join} {table} {on}"] * 6 + [f" {join} {table} USING (k)"] * 3
            others = [f" JOIN {table} USING (rowid)"]
            if all(column.name != "rowid" for _, column in added):  # Or else ASOF picks any of equal values.
                others += [f" ASOF JOIN {table} ON l.rowid > {alias}.rowid"]
            # After a join, rows have no order by which to pair them.
            first_only = [f" POSITIONAL JOIN {table}", f", {table}"] * (alias == "r")
            source += self.choose(forms + others + first_only)
            scope = scope if source.count("SEMI") + source.count("ANTI") else scope + added
        if self.draw_boolean(0.6):
            merged = f" AND k {self.choose(['> 1', 'IS NULL'])}" if "USING (k)" in source else ""
            return self.generate_query(
                ["count(*)", f"count({self.generate_column(scope)[0]})"],
                source,
                f" WHERE {self.generate_condition(scope)}{merged}",
            )
        return self.generate_query(self.generate_select_items(scope), source, self.generate_where(scope))

    def generate_nested_query(self):
        name, other = self.choose(list(self.tables)), self.choose(list(self.tables))
        (outer, scope), (inner, inside) = self.generate_source(name, "o"), self.generate_source(other, "i")
        items, first, second = (
            ", ".join(self.generate_select_items(scope)),
            self.generate_where(scope),
            self.generate_condition(inside),
        )
        shadow, inner_query = self.format_name(name), f"FROM {inner} WHERE {second}"
        outer_query = f"SELECT {items} FROM {outer}"
        only_k = [pair for pair in scope if pair[1].name == "k"]
        return self.choose(
            [
                f"WITH {shadow} AS (SELECT * FROM {outer}{self.generate_where(scope)}) {outer_query}{first}",
                f"WITH {shadow} AS (SELECT k + 1 AS k {inner_query}) SELECT sum(k) FROM {outer} WHERE k > 1",
                f"WITH w AS ({inner_query}) SELECT count(*), (SELECT max(k) FROM w) FROM {outer}{first}",
                f"{outer_query} WHERE {self.generate_predicate(scope)} AND o.k IN (SELECT i.k {inner_query})",
                f"{outer_query} WHERE EXISTS (FROM {inner} WHERE i.k = o.k "
                f"AND {self.generate_predicate(inside + scope)})",
                f"SELECT o.k, (SELECT count(*) {inner_query}) FROM {outer}{first}",
                f"SELECT k FROM {outer}{first} {self.choose(['UNION ALL', 'EXCEPT'])} SELECT k {inner_query}",
                f"SELECT * FROM ({outer_query}{first})",
                f"SELECT k FROM {outer}{first} UNION ALL BY NAME TABLE {self.format_name(other)}",
                f"SELECT count(*) FROM (FROM {outer} LIMIT 9) AS o{first}",
                f"SELECT count(*), max(p) FROM {shadow} AS o(p, k){self.generate_where(only_k)}",
            ]
        )
