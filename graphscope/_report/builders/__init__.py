"""From the analysis to the parts of a report: its graph, tables, summary and gaps."""
