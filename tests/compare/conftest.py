import textwrap

import pytest

import graphscope


@pytest.fixture
def edited(run):
    """Compare a program with a copy in which each of these texts is replaced by the next.

    The first line that is edited is the one to blame, and `assert_blamed` checks that.
    """

    def compare(program, *texts, before=(), **options):
        reference = other = textwrap.dedent(program)
        for old, new in zip(before[::2], before[1::2], strict=True):
            assert old in reference
            reference = other = reference.replace(old, new)
        for old, new in zip(texts[::2], texts[1::2], strict=True):
            assert old in other
            other = other.replace(old, new)
        runs = [run(text, values=True) for text in (reference, other)]
        assert [each.error for each in runs] == [None, None]
        diagnosis = graphscope.diff(*(each.trace for each in runs), **options)

        def assert_blamed(*words, line=None):
            assert diagnosis.verdict == "problems", str(diagnosis)
            (finding,) = diagnosis.findings
            assert finding.location is not None, str(diagnosis)
            assert finding.location.file == str(runs[1].path), str(diagnosis)
            assert (line or texts[1].strip()) in finding.location.source, str(diagnosis)
            assert all(each in finding.message for each in words), finding.message

        diagnosis.assert_blamed = assert_blamed
        return diagnosis

    return compare
