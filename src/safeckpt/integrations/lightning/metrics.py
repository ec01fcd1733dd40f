"""What Lightning has logged so far, on which a scheduler, early stopping or a later save may depend."""

from typing import Any

from torch import Tensor


class Metrics:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._unmerged: dict[str, Any] = {}
        """The loaded sums over the epoch. Lightning makes a place for each when it is first logged."""

    @property
    def _results(self) -> Any:
        return self._trainer.fit_loop.epoch_loop._results

    def state(self, *, within_epoch: bool) -> dict[str, Any]:
        self.merge()
        logged = self._trainer._logger_connector._callback_metrics
        sums = {
            key: {
                "value": each.value.detach().clone(),
                "count": each.cumulated_batch_size.clone() if each.meta.is_mean_reduction else None,
                "names": [each.meta.name, *[each.meta.forked_name(on_step=False)] * each.meta.forked],
            }
            for key, each in self._results.items()
            if within_epoch and each.is_tensor and each.meta.on_epoch and not each.has_reset
        }
        return {
            "logged": {k: v.detach().clone() for k, v in logged.items() if isinstance(v, Tensor)},
            "sums": self._unmerged | sums,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self._trainer._logger_connector._callback_metrics.update(saved["logged"])
        self._unmerged = dict(saved["sums"])

    def merge(self) -> None:
        for key in [key for key in self._unmerged if key in self._results]:
            live, saved = self._results[key], self._unmerged.pop(key)
            value = saved["value"].to(live.value.device)
            if live.meta.is_max_reduction or live.meta.is_min_reduction:
                live.value = live.value.maximum(value) if live.meta.is_max_reduction else live.value.minimum(value)
            else:
                live.value = value + live.value
            if saved["count"] is not None:
                live.cumulated_batch_size = live.cumulated_batch_size + saved["count"].to(live.value.device)

    def end_epoch(self) -> None:
        """With no batch left after the resume, the loaded sums are the epoch's."""
        self.merge()
        logged = self._trainer._logger_connector._callback_metrics
        for saved in self._unmerged.values():
            mean = saved["value"] if saved["count"] is None else saved["value"] / saved["count"]
            logged.update(dict.fromkeys(saved["names"], mean))
        self._unmerged = {}
