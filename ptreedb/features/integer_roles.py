"""Classifies integer columns as identifiers or measurements.

The values alone cannot: a customer id and a quantity are both repeating integers. So the name decides whether a
column is an identifier, and uniqueness decides which kind.
"""

import re
from collections.abc import Callable
from enum import Enum
from functools import lru_cache

# Words are separated by anything but letters and digits, or by a capital after a lowercase letter.
WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")
ENTITY = (
    "account|acct|article|card|case|client|cust|customer|device|employee|flight|invoice|item|member|order|part"
    "|patient|phone|policy|product|serial|session|shop|store|supplier|ticket|transaction|user|vendor"
)
# Both patterns match a name in lowercase, with one space between words.
LABEL_NAME = re.compile(
    r"id .*|(.* )?(id|uid|key|pk|(?<!of )code|zip|zip5|zipcode|postal|postcode|postalcode|plz|fips|phone"
    rf"|sku|ean|upc|isbn|({ENTITY}) ?(id|key|code|no|nr|num|number))( \d+)?"
)
# These are keys only if unique: a repeating `price_index` is a measurement.
KEY_NAME = re.compile(
    r"(.* )?(index|idx|rowid|rownum|rownames|serial)"
    r"|unnamed \d+|(index )?level \d+|column1|row ?(no|number)?|no"
)


class IntegerRole(Enum):
    KEY = "key"  # Identifies a row: every value is distinct.
    LABEL = "label"  # Identifies something that rows share, such as a customer or a postal area.
    MEASUREMENT = "measurement"


def classify_integer_column(name: str, is_unique: Callable[[], bool], is_consecutive: bool) -> IntegerRole:
    """Return the role of a column of integers.

    `is_unique` is called only if the name suggests an identifier, since it scans the column. `is_consecutive` says
    that the column has as many values as there are integers in its range.
    """
    words, is_label_name, is_key_name = _match_name(name)
    if is_label_name:
        return IntegerRole.KEY if is_unique() else IntegerRole.LABEL
    # "runid" and "paid" have the same suffix, so it marks only a consecutive column.
    may_be_key = is_key_name or name == "#" or (words.endswith("id") and is_consecutive)
    return IntegerRole.KEY if may_be_key and is_unique() else IntegerRole.MEASUREMENT


@lru_cache(maxsize=1 << 12)
def _match_name(name: str) -> tuple[str, bool, bool]:
    """Return the words of `name`, and whether they match LABEL_NAME and KEY_NAME."""
    words = " ".join(word.lower() for word in WORD_BREAK.split(name) if word)
    return words, bool(LABEL_NAME.fullmatch(words)), bool(KEY_NAME.fullmatch(words))
