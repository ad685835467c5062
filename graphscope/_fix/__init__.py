"""All of `graphscope fix`: source edits, the trial runs that test them, and the proof."""
