import json
import subprocess
import sys

from paceline.models.config import parse_config
from tests.checkpoints import tiny_config
from tests.models.test_logits import FAMILIES

PROGRAM = """
import json, sys
from paceline.utils.imports import import_quickly
import_quickly("paceline.build")
from paceline.models.config import parse_config
print(json.dumps([repr(parse_config("name", config)) for config in json.load(sys.stdin)]))
assert "sympy" not in sys.modules
"""


def test_every_family_is_read_the_same_by_a_transformers_that_has_no_torch():
    configs = [
        tiny_config(**{key: settings[key] for key in settings.keys() - {"dtype", "shard", "norms", "pad_to"}}).to_dict()
        | {"dtype": "bfloat16"}
        for settings in FAMILIES.values()
    ]
    done = subprocess.run([sys.executable, "-c", PROGRAM], input=json.dumps(configs), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [repr(parse_config("name", config)) for config in json.loads(json.dumps(configs))]
