"""Finding the line at which two runs diverge, from the first result that differs."""
