import re
import shutil
import subprocess
import sys

from support import ROOT, trifuse

README = (ROOT / "README.md").read_text()


def test_the_python_example_and_the_example_command_run(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (snippet,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    shape = subprocess.check_output([sys.executable, "-c", snippet + "print(logits.shape)"], cwd=tmp_path)
    assert shape == b"(1, 10)\n"
    (command,) = re.findall(r"^trifuse (export examples.*)", README, re.MULTILINE)
    assert "fused ConcatAffinity" in trifuse(*command.split(), cwd=tmp_path).stdout
