"""What the checks say about an overwritten tensor."""

from graphscope._analysis.analysis import Analysis
from graphscope._facts.incidents import Overwrite
from graphscope._report.names import shape_text
from graphscope._source import lookup


def subject(analysis: Analysis, overwrite: Overwrite) -> str:
    """The user's name for the tensor."""
    if overwrite.leaf is not None:
        return f"`{analysis.names.leaf(overwrite.leaf)}`"
    write = overwrite.first_write
    name = lookup.subject_name(write.place) if write and not write.torch_frame else None
    return f"`{name}`" if name else f"a {shape_text(overwrite.shape)} tensor"
