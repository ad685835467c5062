"""Each intercepted call goes to one of these, which updates the state and emits events."""
