"""OmegaConf configs, which Hydra and Lightning users keep in their checkpoints."""

from typing import Any

from safeckpt.core import internals
from safeckpt.core.internals import libraries
from safeckpt.core.kinds.base import Kind, Refusal


def _split(config: Any) -> tuple[Any, ...]:
    from omegaconf import OmegaConf

    # A part may refer to keys outside it. Resolving those would write out secrets from the environment.
    root = libraries.config_root(config)
    parts = list(libraries.config_parts(root))
    place = next((keys for keys, part, _ in parts if part is config), None)
    if place is None:
        raise Refusal("it is no longer part of the config that it came from. Save OmegaConf.create(it)")
    flags = {keys: (own.get("struct"), own.get("readonly")) for keys, _, own in parts if own}
    return OmegaConf.to_container(root, resolve=False), flags, place


def _join(content: Any, flags: dict[tuple[Any, ...], Any], place: tuple[Any, ...]) -> Any:
    try:
        from omegaconf import OmegaConf
    except ImportError:
        raise Refusal("it is an OmegaConf config. Run `pip install omegaconf`") from None
    root = OmegaConf.create(content, flags={"allow_objects": True})
    parts = {keys: part for keys, part, _ in libraries.config_parts(root)}
    for keys, (struct, readonly) in flags.items():
        OmegaConf.set_struct(parts[keys], struct)
        OmegaConf.set_readonly(parts[keys], readonly)
    return parts[place]


def has_schema(config: Any) -> bool:
    from omegaconf import OmegaConf

    parts = libraries.config_parts(libraries.config_root(config))
    return any(OmegaConf.get_type(part) not in (dict, list, tuple, None) for _, part, _ in parts)


def refill(old: Any, new: Any) -> Any:
    """`old` with the contents of `new`. A part of a config may refer to keys outside it, so that is replaced."""
    from omegaconf import OmegaConf, flag_override

    if any(
        libraries.config_root(each) is not each or OmegaConf.get_type(each) not in (dict, list) for each in (old, new)
    ):
        return new

    def fill(config: Any, content: Any) -> None:
        parts = {keys[0]: part for keys, part, _ in libraries.config_parts(config) if len(keys) == 1}
        with flag_override(config, ["readonly", "struct", "allow_objects"], [False, False, True]):
            if isinstance(content, dict):
                for key in [key for key in config.keys() if key not in content]:  # noqa: SIM118
                    del config[key]
            else:
                del config[len(content) :]
                config.extend([None] * (len(content) - len(config)))
            for key, item in content.items() if isinstance(content, dict) else enumerate(content):
                if key in parts and type(item) is OmegaConf.get_type(parts[key]):
                    fill(parts[key], item)
                else:
                    config[key] = item

    content = OmegaConf.to_container(new, resolve=False)
    if isinstance(content, (dict, list)):
        fill(old, content)
    return old if OmegaConf.to_container(old, resolve=False) == content else new


_CONFIG = Kind("omegaconf", (), _split, _join, ((dict, list, tuple), dict, tuple), keeps_identity=True)
KINDS = (_CONFIG,)


def kind_of(value: object) -> Kind | None:
    configs = internals.imported("omegaconf", "OmegaConf")
    return _CONFIG if configs is not None and configs.is_config(value) else None
