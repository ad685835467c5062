"""Measuring a trial run of `graphscope fix`. Unlike the recorder, it alters the run freely."""
