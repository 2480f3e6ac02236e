"""recurrence and gated_delta_update, as RecurrenceProblems."""
