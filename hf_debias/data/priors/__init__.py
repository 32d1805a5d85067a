"""Answer normalization, question types and the answer prior."""
