"""What runs in a trial's child process. Unlike the recorder, it alters the run freely."""
