"""Private names of torch.distributed.pipelining."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

# Of PipelineStage, and of the stages that `build_stage` makes from a traced model.
STAGE = ("torch.distributed.pipelining.stage", "_PipelineStageBase")


def around_shape_inference(stage: Any, context: Callable[[], AbstractContextManager[Any]]) -> None:
    """Within a schedule's first step, a stage may run its module once more to learn the shapes of what it sends."""
    if stage.args_recv_info or "_prepare_forward_infra" in vars(stage):
        return

    def prepare(*arguments: Any, **options: Any) -> Any:
        del stage._prepare_forward_infra
        with context():
            return stage._prepare_forward_infra(*arguments, **options)

    stage._prepare_forward_infra = prepare
