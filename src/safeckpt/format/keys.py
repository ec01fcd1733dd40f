"""What the keys of a state give away, where there is no live object to ask."""

import re

WRAPPER_NAMES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
"""No model names a child like this, so in a key these mark a wrapper wherever they stand."""

WEIGHT = re.compile(r"(^|\.)(weight|in_proj_weight|weight_(ih|hh)(_l\d+)?)$")
"""No layer has a tensor of this name and the shape (0,), so such a one is a ZeRO-3 placeholder."""

SECRET = re.compile(r"(^|_)(token|secret|password|api_key)$", re.IGNORECASE)
# These are a tokenizer's, as in TRL's arguments.
_HARMLESS = re.compile(r"(^|_)(bos|eos|pad|unk|sep|cls|mask|stop|per)_token$")

HUB_TOKEN = re.compile(r"hf_[A-Za-z0-9]{30,}")


def without_wrappers(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in WRAPPER_NAMES)


def names_a_secret(key: str) -> bool:
    return key.isidentifier() and bool(SECRET.search(key)) and not _HARMLESS.search(key)


def is_secret(path: str, value: object) -> bool:
    return (
        isinstance(value, str)
        and bool(value)
        and (names_a_secret(path.rpartition(".")[2]) or bool(HUB_TOKEN.search(value)))
    )
