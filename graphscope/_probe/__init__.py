"""Extra backward passes that test the model's own structure, on request."""

from __future__ import annotations

from graphscope._probe.functions import Functions
from graphscope._probe.structure import Structure
from graphscope._probe.term_norms import TermNorms
from graphscope._record.detector import Detector

# Those that `probe=True` adds to a trace.
DETECTORS: tuple[type[Detector], ...] = (Structure, Functions, TermNorms)
