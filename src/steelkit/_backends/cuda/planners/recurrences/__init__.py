"""Plans for a RecurrenceProblem: step by step, or in chunks."""
