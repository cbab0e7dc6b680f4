"""Reading answers back from the text that treeopt prints, as its user does."""

import io
import re

import pandas as pd


def printed_answers(text):
    """The value of each printed result, and its `x` as a frame of one row."""
    found = re.findall(
        r"^M..imum ([\d.]+).*proved optimal.*\n\nfeature .*\n((?:.+\n)+)", text, re.M
    )
    return [(float(value), _row(table)) for value, table in found]


def _row(table):
    names, values, *_ = zip(*(re.split(r" {2,}", line) for line in table.splitlines()), strict=True)
    return pd.read_csv(io.StringIO(f"{','.join(names)}\n{','.join(values)}"))


def printed_numbers(pattern, text):
    """The numbers that stand for each # of `pattern`, at its first match in `text`."""
    match = re.search(pattern.replace("#", r"(-?\d[\d,]*(?:\.\d+)?)"), text)
    return [float(number.replace(",", "")) for number in match.groups()]
