"""The fp16 loss scale. torch's GradScaler has neither DeepSpeed's hysteresis nor its lower limit."""

from .config import Settings


class LossScale:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.dynamic = settings["fp16.enabled"] and settings["fp16.loss_scale"] == 0
        fixed = settings["fp16.loss_scale"] if settings["fp16.enabled"] else 1.0
        self.value = 2.0 ** settings["fp16.initial_scale_power"] if self.dynamic else fixed
        self._patience = settings["fp16.hysteresis"]  # the overflow that uses this up halves the scale
        self._good_steps = 0

    def update(self, overflow: bool) -> None:
        if not self.dynamic:
            return
        settings = self._settings
        if not overflow:
            grow = self._good_steps > 0 and self._good_steps % settings["fp16.loss_scale_window"] == 0
            if grow:
                self.value *= 2
            if grow or settings["fp16.consecutive_hysteresis"]:
                self._patience = settings["fp16.hysteresis"]
        elif self._patience > 1:
            self._patience -= 1
        elif self.value > settings["fp16.min_loss_scale"]:
            self.value = max(self.value / 2, settings["fp16.min_loss_scale"])
        else:
            raise RuntimeError(
                f"The gradients are not finite even at fp16.min_loss_scale ({self.value:g}). "
                "Check the loss for inf or nan, lower the learning rate, or use bf16."
            )
        self._good_steps = 0 if overflow else self._good_steps + 1

    def state_dict(self) -> dict[str, float] | None:
        state = {"value": self.value, "patience": self._patience, "good_steps": self._good_steps}
        return state if self.dynamic else None

    def load_state_dict(self, state: dict | None) -> None:
        if self.dynamic and state:
            self.value, self._patience = state["value"], state["patience"]
            self._good_steps = state["good_steps"]
