"""Call an operator's kernel, and learn what it takes in time and memory."""

from functools import partial
from typing import Any, Protocol

from ..memory.device import Device
from .estimates import Estimate, Estimates
from .half_products import is_emulated, stand_in
from .operators import OperatorInfo
from .workspace import measured_workspace

_WORTH_PROBING = 4 * 2**20


class StandIn(Protocol):
    """Gives results without running kernels, as a run by shapes does."""

    def result(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], estimate: Estimate) -> Any:
        """The operator's result, or NotImplemented to have it run."""


class Kernels:
    def __init__(self, device: Device, times_all: bool = False) -> None:
        """Without ``times_all``, a real step times an operator only when its shapes are new."""
        self._device, self._times_all = device, times_all
        self._stand_in: StandIn | None = None
        self.sees_all = times_all  # whether no kernel may be called but through here
        self.estimates = Estimates(is_for_gpu=device.torch_device.type != "cpu")
        self.seconds = 0.0  # of the timed calls
        self.has_called_extension = False

    @property
    def are_real(self) -> bool:
        return self._stand_in is None

    def time_all(self, times_all: bool) -> None:
        self._times_all, self.sees_all = times_all, times_all or not self.are_real

    def replace_by(self, stand_in: StandIn | None) -> None:
        """Takes effect at once, even for an operator that is making room. None brings the real kernels back."""
        self._stand_in, self.sees_all = stand_in, self._times_all or stand_in is not None

    def call(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], estimate: Estimate) -> Any:
        if self._stand_in and (result := self._stand_in.result(info, args, kwargs, estimate)) is not NotImplemented:
            return result
        if not self._times_all and (estimate.seconds is not None or self._device.asynchronous):
            return info.call(*args, **kwargs)
        result, seconds = self._device.timed(lambda: info.call(*args, **kwargs))
        self.seconds += seconds
        if estimate.seconds is None:
            estimate.seconds = seconds
        return result

    def measure(
        self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], estimate: Estimate, is_exact: bool
    ) -> Any:
        """Like ``call``, and note the least time and the workspace. Unless ``is_exact``, the result may be rounded."""
        if self._stand_in and (result := self._stand_in.result(info, args, kwargs, estimate)) is not NotImplemented:
            return result
        device = self._device
        if not is_exact and is_emulated(info, args, kwargs):
            return stand_in(info, args, estimate, device)
        timed = partial(device.timed, lambda: info.call(*args, **kwargs))
        # While a minimum budget is sought, the workspace keeps its upper bound: a run at that budget has to make room
        # for the bound before it can measure.
        if estimate.seconds is None and self.are_real and estimate.nbytes + estimate.workspace >= _WORTH_PROBING:
            (result, seconds), hidden = device.probed(timed)
            estimate.workspace_bound = estimate.workspace
            estimate.workspace = measured_workspace(info, estimate.workspace, hidden, device.asynchronous, args)
        else:
            result, seconds = timed()
        self.seconds += seconds
        if estimate.seconds is None or seconds < estimate.seconds:
            estimate.seconds = seconds
        return result
