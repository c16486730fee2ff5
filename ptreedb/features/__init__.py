"""Columns as float64 features: selection, grouping, imputation and scaling."""
