"""Every test here has the device "fake". `stand_in.syncs()` and `launches()` count its use."""

import stand_in  # noqa: F401
