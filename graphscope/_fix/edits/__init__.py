"""From a finding to the source edits that might fix it. Nothing here runs the program."""
