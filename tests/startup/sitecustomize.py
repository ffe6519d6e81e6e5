"""Settings for the tests' process and for each Python process that they start.

tests/conftest.py puts this folder on PYTHONPATH, which makes Python import this file at start-up.
"""

import gc
import json
import logging
import os
import traceback
from pathlib import Path


def record_drafter_failure(record):
    """Writes a drafter's exception to the file that tests/conftest.py reads after each test.

    The engine only logs such an exception and goes on, so the tokens alone would never show it. This is a logging
    filter that lets everything through, since a handler would stop Python's default output to stderr.
    """
    if (message := record.getMessage()).startswith("the drafter failed"):
        with Path(os.environ["PACELINE_TEST_DRAFTER_FAILURES"]).open("a") as file:
            file.write(json.dumps({"message": message, "traceback": traceback.format_exc()}) + "\n")
    return True


logging.getLogger("paceline").addFilter(record_drafter_failure)

# At the default threshold, a quarter of the time that importing torch and transformers takes is garbage collection.
gc.set_threshold(20_000)
