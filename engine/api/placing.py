"""Build the model that ``fit`` was given, if it is a function, and put it on the budget's device."""

from collections.abc import Callable

from torch import nn

from ..control.controller import Controller
from ..control.roster import Roster
from .arguments import checked_model


def placed(controller: Controller, given: nn.Module | Callable[[], nn.Module], moves: bool = True) -> nn.Module:
    """A model's own ``to`` may return nothing, or refuse as a quantized one's does, so it is called only to move."""
    runtime = controller.runtime
    with runtime.building():
        model = given if isinstance(given, nn.Module) else checked_model(given())
        if moves and any(tensor.device != controller.device for tensor in (*model.parameters(), *model.buffers())):
            model.to(controller.device)
    with runtime.interceptor.paused():
        Roster(runtime, model).adopt()
    return model
