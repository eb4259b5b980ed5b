"""The comparison of a page with its code's output must be able to fail."""

import pytest

from docs.output import agrees, captured


@pytest.mark.parametrize(
    ("shown", "printed"),
    [
        ("q = 0.0005", "q = 0.06"),
        ("q = 0.06", "q = 0.0005"),
        ("head 10", "head 9"),
        ("accuracy 1", "accuracy 0.999"),
        ("modular 0.50", "mixed 0.50"),
        ("0.50 [0.41]", "0.52 [0.41]"),
        ("0.2", "0.29"),
        ("0.05", "-0.05"),
        ("loss 2.0e-08", "loss 2.0e-03"),
        ("layer4.1.conv1", "layer4.2.conv1"),
        ("loss ...", "loss not finite"),
        ("first\nlast", "first\nbetween\nlast"),
        ("first", "first\nlast"),
        ("first\n...\nlast", "last\nfirst"),
    ],
)
def test_other_output_is_refused(shown, printed):
    assert not agrees(shown, printed)


@pytest.mark.parametrize(
    ("shown", "printed"),
    [
        ("modular 0.50 [0.41, 0.60].", "  modular   0.51 [0.40, 0.60].\n\n"),
        ("0.92", "0.921"),
        ("0.00", "-0.00"),
        ("The loss is .... It was 0.19.", "The loss is 1.5e-08. It was 0.19."),
        ("first\n...\nlast\n...", "first\nlast but one\nbetween\nlast"),
    ],
)
def test_rounding_spacing_and_elided_output_may_differ(shown, printed):
    assert agrees(shown, printed)


def test_a_warning_must_be_shown_and_a_shown_warning_must_be_given():
    code = "import warnings; warnings.warn('Only 3 groups.'); print('done')"
    printed, warned = captured(compile(code, "page.py", "exec"), {})
    assert agrees("UserWarning: Only 3 groups.\ndone", printed, warned)
    for shown in (None, "done", "...\ndone", "UserWarning: Only 4 groups.\ndone"):
        assert not agrees(shown, printed, warned)
    assert not agrees("UserWarning: Only 3 groups.\ndone", printed)


@pytest.mark.parametrize(("file", "count"), [("page.py", 1), ("library.py", 0)])
def test_a_deprecation_counts_if_the_page_causes_it(file, count):
    code = f"import warnings; warnings.warn_explicit('Old.', DeprecationWarning, {file!r}, 1)"
    assert len(captured(compile(code, "page.py", "exec"), {})[1]) == count
