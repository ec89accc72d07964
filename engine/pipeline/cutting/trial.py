"""Try a micro-batch through every possible cut in one process, to prove the cuts and to time what lies between."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ...batches.batch import Batch
from ...profiling.attributes import Attributes
from ...runtime.randomness import generator_state, restore_generators
from ...spec.errors import TightfitError, Unsupported
from ..partial.absent import forgetting_activations, refusal
from ..partial.cut import Handover, Route, StagePass, backward_from
from ..partial.slots import Slot, cudnn_dropouts, inside, snapshot_of

_SWEEPS = 3
_PATIENCE = 5.0  # seconds, after which no further sweep starts


class Trial:
    """Only one stretch between two cuts holds activations and gradients at a time, and no state is left changed."""

    def __init__(
        self, model: nn.Module, route: Route, forward: Callable[[Any], Tensor], piece: Batch, helpers: Sequence[Slot]
    ) -> None:
        """``helpers`` are the attributes inside which a forward changes something."""
        self._helpers = helpers
        self._model, self._route, self._forward, self._piece = model, route, forward, piece
        self._modules = list(model.modules())
        self._started = 0.0

    def sound_cuts(self, cuts: Sequence[int], is_shape_only: Callable[[], bool]) -> list[int]:
        """Those of ``cuts`` that a micro-batch gets through. Refuses a model whose loss they change."""
        cuts = list(cuts)
        with forgetting_activations():
            whole = self._loss([], [])
            while True:
                done: list[float] = []
                try:
                    with _faults_refused():
                        cut = self._loss(cuts, done)
                    break
                except Unsupported:
                    if len(cuts) <= 1:
                        raise
                    del cuts[max(len(done) - 1, 0)]
        tolerance = 1e-5 if self._route.device.type == "cpu" else 1e-2
        if not (is_shape_only() or torch.allclose(cut, whole, rtol=tolerance, equal_nan=True)):
            raise refusal(
                f"a micro-batch's loss is {whole.item():.6g} whole and {cut.item():.6g} cut, so some of its work or "
                "state lies outside PyTorch's functions and its own modules"
            )
        return cuts

    def depends_on(self, helpers: Sequence[Slot]) -> bool:
        """Whether a second pass's loss depends on what the first left inside these attributes."""

        def second_loss(forget: bool) -> Tensor:
            with snapshot_of(self._modules, self._route.device).visited(), forgetting_activations():
                objects, tensors = inside(helpers, self._modules)
                initial, values = Attributes(objects), [tensor.detach().clone() for tensor in tensors]
                self._forward(self._data())
                if forget:
                    initial.restore()
                    for tensor, value in zip(tensors, values, strict=True):
                        tensor.data = value
                return self._forward(self._data()).detach()

        carried = second_loss(forget=False)
        try:
            return not torch.allclose(second_loss(forget=True), carried, rtol=1e-6, atol=0, equal_nan=True)
        except TightfitError:
            raise
        except Exception:  # The second pass fails without what the first left there.
            return True

    def seconds(self, cuts: Sequence[int]) -> list[float]:
        """The forward and backward time of each stretch: the least of a few sweeps, since noise only adds."""
        sweeps: list[list[float]] = []
        while not sweeps or (len(sweeps) < _SWEEPS and sum(map(sum, sweeps)) < _PATIENCE):
            sweeps.append([])
            self._loss(cuts, sweeps[-1], backward=True)
        return [min(times) for times in zip(*sweeps, strict=True)]

    def _loss(self, cuts: Sequence[int], seconds: list[float], *, backward: bool = False) -> Tensor:
        result: Any = Handover()
        with snapshot_of(self._modules, self._route.device).visited():
            for layer in cudnn_dropouts(self._modules, self._route.device):
                layer.dropout = 0.0  # Its masks would depend on where the cuts are.
            for start, stop in pairwise([0, *cuts, len(self._route.positions)]):
                data = self._data() if start == 0 else None
                with self._as_in_its_own_process():
                    stage = StagePass(self._route, range(start, stop), result, on_resume=self._start_clock)
                    result = stage.run(self._forward, data)
                    if backward:
                        _backward(result)
                    seconds.append(self._now() - self._started)
                if backward:
                    self._model.zero_grad()
                result = result.detached(copy=True) if isinstance(result, Handover) else result.detach()
        return result

    @contextlib.contextmanager
    def _as_in_its_own_process(self) -> Iterator[None]:
        """Hide the attributes that earlier stretches set, but let the random stream run on."""
        device = self._route.device
        with snapshot_of(self._modules, device, lambda *_: False, self._helpers).visited():
            yield
            random = generator_state(device)
        restore_generators(random, device)

    def _data(self) -> Any:
        return self._piece.to(self._route.device).clone().data

    def _start_clock(self) -> None:
        self._started = self._now()

    def _now(self) -> float:
        if self._route.device.type == "cpu":
            return time.process_time() / torch.get_num_threads()  # unlike the wall clock, blind to other processes
        torch.cuda.synchronize(self._route.device)
        return time.perf_counter()


@contextlib.contextmanager
def _faults_refused() -> Iterator[None]:
    """Refuse the job if a pass that ran without cuts fails with them."""
    try:
        yield
    except (TightfitError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = repr(error) if not str(error).strip() else str(error).strip().splitlines()[0].rstrip(".")
        raise refusal(f"it runs whole and fails when cut, as with a TorchScript call between units ({cause})") from None


def _backward(result: Handover | Tensor) -> None:
    if isinstance(result, Handover):
        backward_from(result, result.stand_in_gradients())
    elif result.requires_grad:
        result.backward()
