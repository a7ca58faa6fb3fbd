import pytest

from finalizer.base.units import milliseconds_text


@pytest.mark.parametrize(
    ("count", "text"), [(0.1234, "0.123 ms"), (999.4, "999 ms"), (999.6, "1,000 ms")]
)
def test_a_time_has_no_exponent(count, text):
    assert milliseconds_text(count) == text
