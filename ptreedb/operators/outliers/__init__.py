"""The outlier operator: its options, planner and executors."""
