"""When a job's row-wise chains run in tiles, and what a share and a refusal then mean."""

import re
from contextlib import closing, nullcontext
from functools import partial

import pytest
import torch
from harness import assert_identical, train_fitted, train_plain
from row_chains import MLPS, noting_sweeps, rule_for
from torch import nn
from torch.nn import functional as F

from tightfit.engine import fit
from tightfit.engine.control import tiling
from tightfit.engine.control.controller import Controller
from tightfit.engine.control.dry_run import Work
from tightfit.engine.planning.baseline import ordinary_peak
from tightfit.engine.planning.step import StepShape
from tightfit.engine.runtime.executor import Executor
from tightfit.engine.runtime.tiling import rule
from tightfit.engine.spec.budget import parse_budget
from tightfit.engine.spec.errors import BudgetTooSmall
from tightfit.engine.spec.options import MemoryOptions, Strategy

CLASSES, ROWS = 1501, 256
LOGITS = 4 * CLASSES * ROWS


@pytest.fixture(autouse=True)
def small_results_count(monkeypatch):
    monkeypatch.setattr(rule, "SMALLEST", 2**17)
    monkeypatch.setattr(rule, "_SMALLEST_TILE", LOGITS // 16)


class Language(nn.Module):
    """Its hidden layer is large enough to be taken for logits at first."""

    def __init__(self, keeps=False):
        super().__init__()
        self.embedding, self.head = nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES)
        self.block = nn.Sequential(nn.Linear(8, 128), nn.Tanh(), nn.Dropout(0.1), nn.Linear(128, 8))
        self.keeps = keeps

    def forward(self, tokens):
        logits = 5 * torch.tanh(self.head(self.block(self.embedding(tokens))) / 5)
        if self.keeps:
            self.logits = logits.detach()
        return F.cross_entropy(logits[:, :-1].float().flatten(0, 1), tokens[:, 1:].flatten())


def batches(lengths=(64, 64, 41)):
    generator = torch.Generator().manual_seed(1)
    return [{"tokens": torch.randint(CLASSES, (4, length), generator=generator)} for length in lengths]


def plan_of(trained):
    return trained.controller.limits.decision.plan


@pytest.mark.parametrize("autocast", [None, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_a_share_below_one_operator_s_size_trains_to_the_same_bits(autocast):
    none = train_fitted(Language, batches(), "none", autocast=autocast)
    ours = train_fitted(Language, batches(), "auto", "40%", autocast=autocast)
    assert_identical(ours, none)
    assert ours.tensor_peak <= 0.4 * none.tensor_peak < 3 * LOGITS
    assert plan_of(ours).by_rows
    assert not plan_of(none).by_rows
    assert f"rows of {CLASSES:,} values run in" in ours.controller.report.describe()


@pytest.mark.parametrize(("autocast", "products"), [(None, True), (torch.bfloat16, False)])
def test_the_pass_that_plain_training_would_run_is_known_without_running_it(autocast, products):
    data = batches((64,))
    ours = train_fitted(Language, data, "auto", "40%", autocast=autocast, split_products=products)
    derived = tiling.plain_traces([ours.controller.limits.decision.problem.one_pass])
    real = train_fitted(Language, data, "none", autocast=autocast).controller.limits.decision.problem.one_pass
    assert ordinary_peak(derived, StepShape()) == pytest.approx(ordinary_peak([real], StepShape()), rel=0.001)


def test_nothing_is_split_where_everything_fits():
    ours = train_fitted(Language, batches(), "auto", split_products=True)
    assert plan_of(ours).is_empty
    assert_identical(ours, train_plain(Language, batches()))


def test_split_products_go_below_one_copy_of_the_logits():
    ours = train_fitted(Language, batches(), "auto", "14%", split_products=True)
    assert ours.tensor_peak < LOGITS
    torch.testing.assert_close(ours.state, train_plain(Language, batches()).state)


def test_kept_logits_are_those_of_the_weights_before_their_update():
    models = []

    def build():
        models.append(Language(keeps=True))
        return models[-1]

    train_fitted(build, batches(), "auto", "20%", split_products=True)
    train_plain(build, batches())
    torch.testing.assert_close(models[0].logits + 0, models[1].logits)


class Logits(Language):
    def forward(self, tokens):
        return self.head(self.block(self.embedding(tokens)))


def own_script(block):
    """It keeps its logits through backward, reads them after the update, and validates."""
    torch.manual_seed(0)
    model, seen = Logits(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    with block(model) as fitted:
        for batch in batches((64,) * 4):
            logits = model(**batch)
            loss = F.cross_entropy(logits.flatten(0, 1), batch["tokens"].flatten(), label_smoothing=0.1)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            seen += [loss.detach(), logits.detach().amax(-1)]
            del logits
        with torch.inference_mode():
            seen.append(F.cross_entropy(model(**batch).flatten(0, 1), batch["tokens"].flatten()))
        peak = fitted and fitted._controller.runtime.ledger.peak_bytes
        return [*seen, *model.parameters()], fitted and fitted.describe(), peak


@pytest.mark.parametrize(
    ("budget", "products", "copies"), [("35%", False, 1.7), ("20%", True, 1), ("auto", False, None)]
)
def test_a_script_s_own_loop_runs_in_tiles_where_it_needs_to(budget, products, copies):
    ours, plan, peak = own_script(partial(fit, budget=budget, split_products=products))
    tolerance = 1e-5 * products
    torch.testing.assert_close(ours, own_script(lambda _: nullcontext())[0], rtol=tolerance, atol=tolerance)
    assert ("tiles" in plan and peak < copies * LOGITS) if copies else "Everything fits" in plan


def test_validation_runs_in_tiles_with_no_plan():
    with closing(Controller(MemoryOptions(), measure=True)) as controller:
        model, (batch,) = controller.build(Language).eval(), batches((64,))
        with controller.unplanned(), torch.no_grad():
            loss = model(**batch).item()
        assert controller.runtime.ledger.peak_bytes < 1.6 * LOGITS
        assert loss == model(**batch).item()


class Wide(nn.Module):
    """Its MLPs' inner tensors are its largest."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(MLPS[name](4, CLASSES) for name in ("gated", "adapted"))

    def forward(self, features):
        for block in self.blocks:
            features = features + block(features)
        return features.square().mean()


class Volume(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(1, 64, 3, padding=1), nn.ReLU(), nn.ConvTranspose2d(64, 2, 2, 2))

    def forward(self, features):
        return super().forward(features.view(1, 1, -1, 32)).square().mean()


def features():
    return [{"features": torch.randn(rows, 4, generator=torch.manual_seed(rows))} for rows in (1024, 1024, 800)]


@pytest.mark.parametrize("dry_run", [True, False])
def test_an_mlp_takes_one_sweep_in_forward_and_one_for_all_its_gradients(dry_run):
    with noting_sweeps() as sweeps:
        ours = train_fitted(Wide, features(), "auto", "8%", split_products=True, dry_run=dry_run)
    torch.testing.assert_close(ours.state, train_plain(Wide, features()).state)
    assert len(sweeps) == 3 * 2 * 2  # steps, blocks and directions
    assert ours.tensor_peak < 1024 * CLASSES * 4
    assert ours.controller.plans.kinds[None].misses == 0  # The shorter batch has followed the plan too.


def test_a_weight_s_own_hook_sees_an_ordinary_gradient():
    seen = []

    def build():
        model = Wide()
        model.blocks[0].up.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(type(weight.grad)))
        return model

    ours = train_fitted(build, features(), "auto", "8%", split_products=True)
    torch.testing.assert_close(ours.state, train_plain(Wide, features()).state)
    assert seen == [torch.Tensor] * 3


def test_convolutions_run_in_tiles_where_the_budget_needs_it():
    ours = train_fitted(Volume, features(), "auto", "40%", split_products=True)
    torch.testing.assert_close(ours.state, train_plain(Volume, features()).state)
    assert "convolutions run in tiles" in ours.controller.report.describe()


@pytest.mark.parametrize("build", [Wide, Volume])
def test_layers_run_whole_where_they_fit(build):
    ours = train_fitted(build, features(), "auto", split_products=True)
    assert_identical(ours, train_plain(build, features()))


def test_a_sweep_s_result_is_recomputed_to_the_same_bits():
    layer, inputs = MLPS["gated"](4, CLASSES), features()[0]["features"]
    with closing(Controller(MemoryOptions())) as controller, noting_sweeps() as sweeps, torch.no_grad():
        runtime = controller.runtime
        runtime.interceptor.tiler.follow(rule_for(CLASSES))
        recording = Executor(runtime.storages, runtime.kernels)
        recording.advance = lambda name, reads: True
        with runtime.on(), runtime.interceptor.using(recording):
            result = layer(inputs).filled()
            expected = result.clone()
            with runtime.interceptor.paused():
                runtime.ledger.drop(runtime.storages.value_of(result))
            assert torch.equal(result, expected)
    assert len(sweeps) == 2


def refusal(build, batch, **strategy):
    with closing(Controller(MemoryOptions(Strategy(**strategy), parse_budget("1%")))) as controller:
        model = controller.build(build)
        controller.attach(model, torch.optim.SGD(model.parameters()), StepShape())
        with pytest.raises(BudgetTooSmall) as raised:
            controller.plan(Work([lambda: model(**batch)]))
        assert controller.runtime.interceptor.tiler.rule is None
    return str(raised.value)


@pytest.mark.parametrize(("build", "data"), [(Language, batches), (Wide, features), (Volume, features)])
def test_a_refusal_names_the_share_that_split_products_would_need(build, data):
    advice = re.search(r"With strategy.split_products=true .* about (\d+%)", refusal(build, data()[0]))
    split = refusal(build, data()[0], split_products=True)
    assert f"as a share, {advice[1]}" in split
    assert "split_products" not in split


@pytest.mark.parametrize("is_own_loop", [False, True])
@pytest.mark.parametrize(("build", "data"), [(Language, batches), (Wide, features), (Volume, features)])
def test_a_refusal_in_python_says_what_split_products_would_save(build, data, is_own_loop):
    model, batch = build(), data()[0]
    optimizer = torch.optim.SGD(model.parameters())

    def train():
        with fit(model, None if is_own_loop else optimizer, "3%") as fitted:
            for _ in range(4):
                if is_own_loop:
                    model(**batch).backward()
                    optimizer.step()
                else:
                    fitted.step(lambda: model(**batch))

    with pytest.raises(BudgetTooSmall, match=r"split_products=True .* saves up to [1-9]") as raised:
        train()
    assert str(raised.value).count("split_products") == 1
