"""Executes a plan on P-trees and DuckDB."""
