from functools import partial

import pytest
import torch
from torch import nn
from toy_jobs import metric, mlp, run, toy, trained

from tightfit.engine.training import schedules
from tightfit.engine.training.optimizers import build_optimizer


def groups(model, *wanted, **keys):
    names = {weight: name for name, weight in model.named_parameters()}
    optimizer = build_optimizer(toy("unused", param_groups=wanted), model, **keys)
    return [([names.get(weight) for weight in group["params"]], group["lr"]) for group in optimizer.param_groups]


def test_the_first_match_wins_and_the_rest_keep_the_optimizers_options():
    assert groups(mlp(), {"match": "0.*", "lr": 0.5}, {"match": "*.bias", "lr": 0}) == [
        (["2.weight", "4.weight"], 0.1),
        (["0.weight", "0.bias"], 0.5),
        (["2.bias", "4.bias"], 0),
    ]


def test_a_stage_has_every_group_even_if_it_holds_none_of_it():
    found = groups(mlp(), {"match": "0.*", "lr": 0.5}, holds=lambda name: name == "4.bias")
    assert found == [(["4.bias"], 0.1), ([], 0.5)]


def test_a_tied_weight_answers_to_each_name():
    model = nn.ModuleDict({"embedding": nn.Embedding(3, 3), "head": nn.Linear(3, 3)})
    model.head.weight = model.embedding.weight
    assert groups(model, {"match": "head.weight", "lr": 0.5}) == [(["head.bias"], 0.1), (["embedding.weight"], 0.5)]


def test_the_schedule_scales_each_groups_own_rate(tmp_path):
    torch.manual_seed(0)
    before = mlp().state_dict()
    job = toy(tmp_path, param_groups=({"match": "0.*", "lr": 0.0},), scheduler=partial(schedules.step, 2, 0.5))
    assert {name for name, weight in trained(job).items() if weight.equal(before[name])} == {"0.weight", "0.bias"}
    assert metric(tmp_path, "lr") == [0.1, 0.1, 0.05, 0.05]


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        ([{"match": "0.wieght"}], "0.wieght matches no parameter.*0.weight"),
        ([{"match": "2.bias"}], "only frozen"),
        ([{"match": "*"}, {"match": "0.*"}], "first match wins"),
        ([{"match": "*", "wieght_decay": 0}], "wieght_decay=0 for \\* is no option of SGD"),
        ([{"match": "*", "lr": -1}], "must be a number from 0"),
        ([{"match": "*", "lr": "fast"}], "must be a number from 0"),
    ],
)
def test_an_entry_that_cannot_apply_is_named(wanted, words):
    model = mlp()
    model[2].bias.requires_grad_(False)
    with pytest.raises(ValueError, match=words):
        groups(model, *wanted)


def test_a_glob_that_matches_nothing_is_bad_input(tmp_path):
    assert run(toy(tmp_path, param_groups=({"match": "head.*"},))).exit_code == 2
