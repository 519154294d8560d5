"""The cells of a replay's ledger.csv."""

import csv
import io
from itertools import product

from sinks.ledger.csv_file import _joined


def test_text_is_quoted_as_the_csv_module_does_it():
    texts = ["a" + "".join(each) for each in product(["", ",", '"', "\r", "\n", " ", "\\", "é"], repeat=3)]
    csv.writer(file := io.StringIO()).writerow([*texts, "", "", "true", "1", "'=1,2"])
    assert _joined([*texts, "", None, True, 1, "=1,2"]) + "\r\n" == file.getvalue()
