import re
import subprocess
import sys
from pathlib import Path

from matplotlib.image import imread

SCRIPT = Path(__file__).parents[2] / "examples" / "meta_learn.py"


def test_meta_learned_optimizers_beat_the_best_swept_sgd(tmp_path):
    command = [sys.executable, SCRIPT, "--output_dir", tmp_path]
    printed = subprocess.check_output(command, text=True)
    sgd, sgdm, learned = map(float, re.findall(r"mean held-out loss ([\d.]+)", printed))
    assert learned < sgdm < sgd
    assert 0.03 < float(re.search(r"SGD \(rate ([\d.]+)\)", printed)[1]) < 3, "inside the sweep"
    assert imread(tmp_path / "comparison.png").std() > 0
