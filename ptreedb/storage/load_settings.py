"""Load settings: how a column's text was parsed, such as its date order, so that an append parses it the same way.

They travel as Arrow field metadata. Storage keeps them without interpreting them.
"""

import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

LOAD_SETTINGS_KEY = b"ptreedb.load_settings"


def with_load_settings(field: pa.Field, settings: Mapping[str, Any]) -> pa.Field:
    """Return `field` with the JSON-serializable `settings` in its metadata."""
    return field.with_metadata((field.metadata or {}) | {LOAD_SETTINGS_KEY: json.dumps(dict(settings))})


def get_load_settings(field: pa.Field) -> dict[str, Any]:
    """Return the load settings of `field`; empty if its metadata has no JSON object under the key."""
    try:
        settings = json.loads((field.metadata or {}).get(LOAD_SETTINGS_KEY, b"{}"))
    except ValueError, RecursionError:
        return {}
    return settings if isinstance(settings, dict) else {}
