"""Every script in examples/ runs."""

import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from matplotlib.image import imread

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
# A script needs an entry only if it is slow with its defaults.
QUICK_ARGUMENTS = {
    "digits.py": ["--steps", "20", "--optimizer", "lion"],
    "flax_digits.py": ["--steps", "3"],
    "pretrain.py": ["--steps", "2"],
}
TESTED_BELOW = {"low_precision.py", "torch_convnet.py", "torch_finetune.py"}


def run(name, folder, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", timeout=300)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize(
    "name", sorted({path.name for path in EXAMPLES.glob("*.py")} - TESTED_BELOW)
)
def test_example_runs_and_reports(name, tmp_path):
    assert run(name, tmp_path, *QUICK_ARGUMENTS.get(name, [])).stdout


def test_demo_learns_the_digits_with_every_optimizer(tmp_path):
    done = run("digits.py", tmp_path)
    accuracies = [float(each) for each in re.findall(r"test accuracy ([\d.]+)%", done.stdout)]
    assert len(accuracies) > 1
    assert min(accuracies) >= 95
    assert "100%" in done.stderr  # The progress bar.
    assert imread(tmp_path / "loss_curves.png")[..., :3].std() > 0


def test_few_bits_train_as_well_as_float32(tmp_path):
    runs = ["AdamW", "bfloat16 Quantized(AdamW)", "bfloat16 torch.optim.AdamW"]
    report = run("low_precision.py", tmp_path, "--steps", "300", "--seeds", "1", "--runs", *runs)
    full, ours, theirs = map(float, re.findall(r"final loss ([\d.]+)", report.stdout))
    assert ours == pytest.approx(full, rel=0.005)
    assert theirs > 1.01 * full  # So the run is one where rounding matters.


def test_the_average_of_a_network_with_batch_norm_is_a_good_model(tmp_path):
    report = run("torch_convnet.py", tmp_path, "--epochs", "4").stdout
    assert float(re.findall(r"averaged ([\d.]+)%", report)[-1]) > 95


@pytest.mark.filterwarnings("ignore")
def test_a_killed_fine_tune_resumes_and_ships_the_model_that_it_scored(tmp_path):
    import transformers  # noqa: PLC0415 - It takes seconds, which other tests need not wait.

    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=384, n_positions=32, n_embd=8, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "tiny")
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "tiny")
    arguments = ["--model", "tiny", "--steps", "120"]
    command = [sys.executable, EXAMPLES / "torch_finetune.py", *arguments]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as first:
        while first.poll() is None and not any(tmp_path.glob("*/checkpoint-60")):
            time.sleep(0.01)
        first.kill()
    report = run("torch_finetune.py", tmp_path, *arguments).stdout
    assert re.search(r"resuming from .*checkpoint-(30|60)", report)
    losses = [float(each) for each in re.search("logged losses: (.*)", report)[1].split()]
    assert len(losses) == 4
    assert float(re.search("saved model: (.*)", report)[1]) == min(losses) < losses[0]
