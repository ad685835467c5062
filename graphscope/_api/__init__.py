"""What `graphscope` exports, and the options that every way in shares."""
