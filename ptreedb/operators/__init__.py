"""The query operators: `outliers`, `evaluate`, `knn`, `explain` and point queries."""
