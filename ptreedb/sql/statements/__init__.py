"""Statement dispatch, and the statements that write."""
