import re
import subprocess
import sys
from pathlib import Path

from matplotlib.image import imread

SCRIPT = Path(__file__).parents[2] / "examples" / "fine_tune.py"


def test_fine_tuning_learns_the_new_digits(tmp_path):
    printed = subprocess.check_output([sys.executable, SCRIPT], cwd=tmp_path, text=True)
    accuracy = {stage: float(n) for stage, n in re.findall(r"(.+): ([\d.]+)% test", printed)}
    assert accuracy["Pre-training"] > 97
    assert 80 < accuracy["Frozen trunk"] < accuracy["Layer-wise rates"]
    assert re.search(r"conv_0/kernel.*frozen", printed)
    assert re.search(r"conv_0/kernel.*Adam.*0\.125", printed)
    assert imread(tmp_path / "outputs/fine_tune/accuracy.png").std() > 0
