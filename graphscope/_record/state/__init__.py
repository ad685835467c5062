"""What is known as the program runs. Observers keep it up to date, and detectors read it."""
