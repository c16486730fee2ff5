"""The process's resources: settings, threads, memory, progress, kernel compilation and DuckDB."""
