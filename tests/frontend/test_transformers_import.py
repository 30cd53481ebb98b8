import json
import subprocess
import sys

import pytest
import transformers.models

SCRIPT = """
import json, sys
from outlast.frontend.tokenization.transformers_import import import_transformers

sys.modules["torch"], opened = None, []
sys.addaudithook(lambda event, details: event == "open" and opened.append(str(details[0])))
models = import_transformers().models
print(json.dumps([sum(path.endswith("/modeling_llama.py") for path in opened), models._class_to_module]))
"""


@pytest.mark.slow
def test_the_models_are_scanned_once_and_with_the_usual_result():
    scans, modules = json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT]))
    assert scans == 1
    assert modules["LlamaConfig"] == "llama.configuration_llama"
    assert modules.keys() == transformers.models._class_to_module.keys()
