import importlib
import random

# rich draws a number as it is imported, and that may be after the user's seed.
_state = random.getstate()
importlib.import_module("rich.style")
random.setstate(_state)
