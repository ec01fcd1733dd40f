"""Each rank's own state, within a checkpoint that rank 0 alone writes."""

import base64
import io
from typing import Any

import torch

from safeckpt.api.loading import load
from safeckpt.core.flatten import flatten
from safeckpt.core.kinds.torch_values import as_bytes, as_tensor
from safeckpt.distributed.rank_groups import DEFAULT_TIMEOUT
from safeckpt.distributed.ranks import Ranks
from safeckpt.runtime.log import logger
from safeckpt.tensorio.write.flat_file import store_file

_CALL = "save_checkpoint()"
# After an exception, a rank may save alone.
_SECONDS_FOR_OTHERS = 20.0


class RankStates:
    """A state is stored as a tensor of bytes, which any plugin can save, and any `weights_only` load."""

    def __init__(self, count: int) -> None:
        self._ranks = Ranks(DEFAULT_TIMEOUT, alone=count == 1)
        self._saves = 0

    def close(self) -> None:
        self._ranks.close()

    def gathered(self, own: dict[str, Any]) -> list[torch.Tensor | None]:
        store_file(flatten(own), buffer := io.BytesIO(), {}, durable=False)
        ranks, self._saves = self._ranks, self._saves + 1
        if not ranks.others_come(f"{_CALL} {self._saves}", _SECONDS_FOR_OTHERS):
            return [as_tensor(buffer.getvalue()) if rank == ranks.rank else None for rank in range(ranks.count)]
        texts = ranks.exchange(_CALL, base64.b64encode(buffer.getbuffer()).decode())
        return [as_tensor(base64.b64decode(text)) for text in texts]

    def own(self, saved: list[torch.Tensor | None], rank: int) -> dict[str, Any] | None:
        """None on all ranks, unless there is a state for each."""
        if len(saved) != self._ranks.count or any(each is None for each in saved):
            if not rank:
                logger.warning(
                    "The resume is not exact: the checkpoint has the state of %d ranks, and this run has %d. Lightning "
                    "starts the epoch's batches over.",
                    sum(each is not None for each in saved),
                    self._ranks.count,
                )
            return None
        state: dict[str, Any] = load(io.BytesIO(as_bytes(torch.as_tensor(saved[rank]).cpu())), progress=False)
        return state
