"""OmegaConf configs, which Hydra and Lightning users keep in their checkpoints."""

from typing import Any

from safeckpt.core import internals
from safeckpt.core.kinds.base import Kind, Refusal


def _split(config: Any) -> tuple[Any, ...]:
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        # Part of a larger config may refer to keys that are not saved with it.
        content = OmegaConf.to_container(config, resolve=not internals.is_root_config(config))
    except OmegaConfBaseException as error:
        raise Refusal(f"this part of a config does not resolve ({error}). Save the whole config") from error
    return content, OmegaConf.is_struct(config), OmegaConf.is_readonly(config)


def _join(content: Any, struct: bool | None, readonly: bool | None) -> Any:
    try:
        from omegaconf import OmegaConf
    except ImportError:
        raise Refusal("it is an OmegaConf config. Run `pip install omegaconf`") from None
    config = OmegaConf.create(content, flags={"allow_objects": True})
    OmegaConf.set_struct(config, struct)
    OmegaConf.set_readonly(config, readonly)
    return config


_FLAG = (bool, type(None))
_CONFIG = Kind("omegaconf", (), _split, _join, ((dict, list, tuple), _FLAG, _FLAG), keeps_identity=True)
KINDS = (_CONFIG,)


def kind_of(value: object) -> Kind | None:
    configs = internals.imported("omegaconf", "OmegaConf")
    return _CONFIG if configs is not None and configs.is_config(value) else None
