"""Compare what a block of code prints with what its page shows.

Words and integers must be equal. A decimal may be off by one in its last digit, as another
processor may round the other way. A line of `...` stands for any lines, and `...` within a line
for one value. Each warning must be shown, on a line such as `UserWarning: its message`.
"""

import contextlib
import io
import re
import warnings
from decimal import Decimal

# Not the digits inside a name, such as layer4.1.conv1.
DECIMAL = r"(?<![\w.])-?\d+(?:\.\d+(?:e[-+]\d+)?|e[-+]\d+)(?!\.?\w)"
WARNING = re.compile(r"\w*Warning: ")
# Python shows these only to the author of the code that causes them.
FOR_AUTHORS = (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning)


def captured(code, names):
    """Run compiled code. Return what it prints, and each warning that a reader would get."""
    with (
        contextlib.redirect_stdout(io.StringIO()) as output,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        exec(code, names)
    seen = (
        f"{warning.category.__name__}: {warning.message}"
        for warning in caught
        if warning.filename == code.co_filename or not issubclass(warning.category, FOR_AUTHORS)
    )
    return output.getvalue(), list(dict.fromkeys(seen))


def close(shown, printed):
    """Whether two decimals differ by at most one in the last digit of the more precise."""
    a, b = Decimal(shown), Decimal(printed)
    return abs(a - b) <= Decimal(10) ** min(a.as_tuple().exponent, b.as_tuple().exponent)


def same_line(shown, printed):
    parts = re.split(f"({DECIMAL})", " ".join(shown.split()))
    words = (re.escape(part).replace(re.escape("..."), r"\S+") for part in parts[::2])
    found = re.fullmatch(f"({DECIMAL})".join(words), " ".join(printed.split()))
    return bool(found) and all(map(close, parts[1::2], found.groups()))


def same_lines(shown, printed):
    if not shown:
        return not printed
    if shown[0] == "...":
        return any(same_lines(shown[1:], printed[start:]) for start in range(len(printed) + 1))
    return bool(printed) and same_line(shown[0], printed[0]) and same_lines(shown[1:], printed[1:])


def lines(text):
    return [line.strip() for line in text.splitlines() if line.strip()]


def agrees(shown, printed, warned=()):
    """Whether a page shows this output. `shown` is None where it shows none."""
    if shown is None:
        return not warned
    notices = [line for line in lines(shown) if WARNING.match(line)]
    others = [line for line in lines(shown) if not WARNING.match(line)]
    return same_lines(notices, list(warned)) and same_lines(others, lines(printed))
