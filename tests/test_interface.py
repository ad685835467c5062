"""What a release exports stays as it is."""

import graphscope


def test_the_public_names():
    assert dir(graphscope) == ["Finding", "load", "make_dot", "trace"]
