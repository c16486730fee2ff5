"""Helpers that every layer uses: options, identifiers, messages and Arrow buffers."""
