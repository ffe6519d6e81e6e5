"""Records every exception that a drafter raises, in the tests' process and in each Python process that they start.

The engine only logs such an exception and goes on, so the tokens alone would never show it. tests/conftest.py puts
this folder on PYTHONPATH, which makes Python import this file at start-up, and it reads the records after each test.
"""

import json
import logging
import os
import traceback
from pathlib import Path


def record_drafter_failure(record):
    """A logging filter that lets everything through. A handler would stop Python's default output to stderr."""
    if (message := record.getMessage()).startswith("the drafter failed"):
        with Path(os.environ["PACELINE_TEST_DRAFTER_FAILURES"]).open("a") as file:
            file.write(json.dumps({"message": message, "traceback": traceback.format_exc()}) + "\n")
    return True


logging.getLogger("paceline").addFilter(record_drafter_failure)
