"""The benchmarks compare like with like, and report what they measured. No time is asserted."""

import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
from processes import quick_xla

import typedopt as to
from benchmarks.contenders import ours
from benchmarks.harness import DisagreementError, Options, Race
from benchmarks.table import Row, Table
from benchmarks.workloads import ADAMW, WORKLOADS

ROOT = Path(__file__).parents[2]
# The cuda suite needs a GPU or its stand-ins, so it is tested with that back end.
SUITES = sorted({path.stem for path in ROOT.glob("benchmarks/suites/[!_]*.py")} - {"cuda"})
BRIEF = Options(workloads=("tiny",), rounds=1, seconds=0)
STACK = to.MovingAverage(to.ClipByGlobalNorm(to.AdamW(**ADAMW)), 0.9)


@pytest.mark.parametrize(
    ("name", "leaves", "elements"),
    [
        ("tiny", 4, 385),
        ("mlp", 4, 101_770),
        ("many", 500, 264_000),
        # GPT-2 small, without its position table and its last norm.
        ("124M", 145, 124_439_808 - 1024 * 768 - 2 * 768),
        ("resnet50", 161, 25_557_032),
    ],
)
def test_workloads_have_their_models_sizes(name, leaves, elements):
    assert len(WORKLOADS[name]) == leaves
    assert sum(map(math.prod, WORKLOADS[name])) == elements


@pytest.mark.parametrize(
    "change",
    [
        {"lr": 0.0101},
        {"beta1": 0.8},
        {"beta2": 0.9},
        {"weight_decay": 0.0},
        {"max_norm": 1e9},
        {"average_decay": 0.8},
    ],
    ids=str,
)
def test_a_peer_that_computes_something_else_is_refused(change):
    peer = ours.inplace(to.replace(STACK, **change), averaged=True)
    with pytest.raises(DisagreementError, match="peer differs"):
        Race("", ours.inplace(STACK, averaged=True), {"peer": peer}).table(BRIEF)


def test_contenders_that_do_nothing_are_refused():
    idle = ours.inplace(to.AdamW(lr=0))
    with pytest.raises(DisagreementError, match="moved the parameters by 0"):
        Race("", idle, {"peer": idle}).table(BRIEF)


def test_the_ratio_is_against_the_fastest_peer():
    seconds = {"typedopt": 2e-6, "floor": 1e-6, "slow": 2e-3, "fast": 5e-6, "absent": None}
    table = Table("Title", [Row("tiny", seconds, target=3, floor_target=0.4)])
    row = "| tiny | 2.0 | 1.0 | 2,000 | 5.0 | - | 2.50 | 3.00 MISSED | 50% | 40% met |"
    assert str(table).splitlines()[-1] == row


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Each suite's part of one run, as starting the peers' libraries takes longer than a suite."""
    command = [sys.executable, "-m", "benchmarks", *SUITES, "--quick"]
    settings = quick_xla(tmp_path_factory.mktemp("benchmarks"))
    report = subprocess.check_output(command, cwd=ROOT, env=settings, encoding="utf-8")
    return dict(part.split("\n", 1) for part in report.split("\n## ")[1:])


@pytest.mark.slow
@pytest.mark.parametrize("suite", SUITES)
def test_suite_agrees_with_its_peers_and_prints_tables(suite, reports):
    tables = re.findall(r"^### .*\n\n((?:\|.*\n)+)", reports[suite], re.MULTILINE)
    assert tables
    for table in tables:
        header, _, *rows = (line[2:-2].split(" | ") for line in table.splitlines())
        assert {"workload", "typedopt", "ratio", "target"} <= set(header)
        assert rows
        for row in rows:
            cells = dict(zip(header, row, strict=True))
            assert re.fullmatch(r"[\d,.]+", cells["typedopt"])
            # Start-up's only peer is too slow to build here.
            assert suite == "startup" or re.fullmatch(r"[\d.]+", cells["ratio"])
