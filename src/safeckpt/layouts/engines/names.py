"""An engine's files, as far as their names tell. No torch."""

import re
from typing import NamedTuple

from safeckpt.errors import OTHER_TOOL, CheckpointError

ZERO, DCP, RANK_FILES = "DeepSpeed ZeRO", "torch.distributed.checkpoint", "DTensor files"

ZERO_FILE = re.compile(
    r"((bf16_)?zero_pp_rank_(?P<rank>\d+)_?)?mp_rank_(?P<tensor_rank>\d+)_(?P<part>model|optim)_states\.pt"
)
DCP_METADATA = re.compile(r"(__(?P<rank>\d+))?\.metadata")
RANK_FILE = re.compile(r"(?P<stem>.*?)[-_.]?(world_size_(?P<count>\d+)_)?rank[-_]?(?P<rank>\d+)\.(pt|pth|bin)")
LIGHTNING_REST = "meta.pt"

_OF_TRAINING = re.compile(r"model|optim|weights|ckpt|checkpoint|state|shard|fsdp|world_size|^rank", re.IGNORECASE)
_UNREAD_ZERO = (
    (re.compile(r".*(expp_rank|expert)_\d+.*_states\.pt"), "expert parallelism (MoE)"),
    (re.compile(r"layer_\d+.*_states\.pt"), "pipeline parallelism"),
    (re.compile(r".*mp_rank_0*[1-9]\d*_(model|optim)_states\.pt"), "tensor or pipeline parallelism"),
    (re.compile(r"offloaded_tensors"), "offload to NVMe"),
    (re.compile(r"zero"), "universal checkpoint format"),
)


class EngineFiles(NamedTuple):
    format: str
    folder: str
    names: list[str]
    key: str = ""
    """The entry that they hold. For ZeRO, which has several, what follows their names. Empty for a whole state."""
    is_lone: bool = False
    """Whether the folder that was asked for holds one checkpoint file, and no other."""

    @property
    def entries(self) -> list[str]:
        """As far as shows without a look into them."""
        return [f"model{self.key}", f"optimizer{self.key}"] if self.format == ZERO else [self.key] * bool(self.key)

    @property
    def may_be_training(self) -> bool:
        """Ranks write their metrics and predictions under such names too."""
        return self.format != RANK_FILES or bool(_OF_TRAINING.search(self.names[0]))

    @property
    def has_last_file(self) -> bool:
        return self.format != DCP or any(map(DCP_METADATA.fullmatch, self.names))

    @property
    def unread_variant(self) -> CheckpointError | None:
        for pattern, feature in _UNREAD_ZERO if self.format == ZERO else ():
            if any(map(pattern.fullmatch, self.names)):
                return not_read(self.folder, f"DeepSpeed wrote it with its {feature}")
        return None


def not_read(path: str, variant: str) -> CheckpointError:
    advice = "Load it with the tool that wrote it, and save it once with safeckpt."
    return CheckpointError(f"{variant}, which safeckpt does not read.", path=path, advice=advice, code=OTHER_TOOL)
