"""What every layer shares: settings, problem types, the two pattern types and small helpers."""
