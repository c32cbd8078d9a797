import prodigyopt
import pytest
import schedulefree
from side_by_side import assert_same_path, build, each_pair, our_path, slowed, torch_path

import typedopt as to

pytestmark = pytest.mark.slow


@each_pair(
    "schedulefree",
    (
        "AdamWScheduleFree(params, 0.05, (0.8, 0.9), 1e-3, 0.1, 20, weight_lr_power=1)",
        "ScheduleFreeAdamW(lr=0.05, beta1=0.8, beta2=0.9, eps=1e-3, weight_decay=0.1,"
        " warmup_steps=20, weight_lr_power=1)",
    ),
    ("SGDScheduleFree(params)", "ScheduleFreeSGD()"),
    (
        "SGDScheduleFree(params, 0.3, weight_decay=0.1, warmup_steps=20)",
        "ScheduleFreeSGD(lr=0.3, weight_decay=0.1, warmup_steps=20)",
    ),
)
def test_schedule_free(theirs, ours):
    optimizer = slowed(build(ours, to))

    def their_path():
        return torch_path(lambda params: build(theirs, schedulefree, params=params))

    def their_averages():
        for outside, params in their_path():
            outside.eval()
            yield outside, params
            outside.train()

    assert_same_path(our_path(optimizer), their_path())
    averages = ((state, optimizer.eval_params(state, p)) for state, p in our_path(optimizer))
    assert_same_path(averages, their_averages())


@each_pair(
    "prodigyopt",
    (
        "Prodigy(params, 0.5, (0.8, 0.9), 0.99, weight_decay=0.1, d0=1e-4, d_coef=2)",
        "Prodigy(lr=0.5, beta1=0.8, beta2=0.9, beta3=0.99, weight_decay=0.1, d0=1e-4, d_coef=2)",
    ),
    # With exactly 0 the package switches to another formula.
    ("Prodigy(params, betas=(1e-30, 0.99))", "Prodigy(beta1=0, beta2=0.99)"),
)
def test_prodigy(theirs, ours):
    def make(params):
        outside = build(theirs, prodigyopt, params=params)
        outside.param_groups[0]["eps"] = 1e-30
        return outside

    assert_same_path(our_path(slowed(to.replace(build(ours, to), eps=1e-30))), torch_path(make))


def test_prodigy_adds_eps_as_the_authors_do_while_d_stands_still():
    options = {"eps": 1e-3, "d0": 0.01, "d_coef": 1e-6}
    theirs = torch_path(lambda params: prodigyopt.Prodigy(params, **options))
    assert_same_path(our_path(slowed(to.Prodigy(**options))), theirs)
