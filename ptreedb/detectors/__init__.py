"""The detectors, one module each. They operate on points and neighbor lists, independent of storage and SQL."""
