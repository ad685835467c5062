"""The runs of `graphscope fix`: each in a child process that leaves the files as they were."""
