"""Parse SQL text into tokens and syntax trees."""
