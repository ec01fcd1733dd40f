"""The files that go with a model's weights: its configs, its tokenizer, its chat template and its processor."""

import errno
import json
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any

from safeckpt.errors import CheckpointError
from safeckpt.format import json_text
from safeckpt.layouts import hub
from safeckpt.storage import fs

CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG = "config.json", "adapter_config.json", "generation_config.json"

# Only what is named here is copied, since a run's folder also has logs, arguments and perhaps a token.
_TOKENIZER = (
    *("tokenizer.json", "tokenizer.*.json", "tokenizer.model*", "tokenizer_config.json", "tekken.json", "*.tiktoken"),
    *("special_tokens_map.json", "added_tokens.json", "*vocab*.json", "vocab*.txt", "merges.txt", "bpe.codes"),
    *("sp*.model", "*piece*.model", "*spm*.model", "*.spm", "dict.txt", "normalizer.json", "emoji.json"),
    *("word_shape.json", "word_pronunciation.json", "prophetnet.tokenizer", "byte_maps.json"),
)
_CHAT_TEMPLATE = ("chat_template.jinja", "chat_template.json")
_PROCESSOR = ("*processor_config.json", "audio_tokenizer_config.json", "feature_extractor_config.json")
_SUBFOLDERS = ("additional_chat_templates", "*_tokenizer")
_CODE = "*.py"
_NOT_THE_MODELS_CODE = "zero_to_fp32.py"
# The files of each come from one folder, or two tokenizers would be mixed.
_SETS = ((CONFIG,), (GENERATION_CONFIG,), (ADAPTER_CONFIG,), _TOKENIZER, _CHAT_TEMPLATE, _PROCESSOR)
_ON_THE_HUB = (*chain(*_SETS), *(f"{each}/*" for each in _SUBFOLDERS), _CODE)


def _matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def has_tokenizer(files: Iterable[str]) -> bool:
    """Or a processor."""
    return bool(_matching(files, (*_TOKENIZER, *_PROCESSOR)))


def folder_with_files(place: str) -> str:
    """For a folder, a config in one, or an `hf://` URL."""
    if hub.is_named_by(place):
        return hub.download_matching(place, _ON_THE_HUB)
    if not fs.exists(place):
        raise FileNotFoundError(errno.ENOENT, "No such folder. For a model on the Hub, pass hf://owner/name", place)
    return place if fs.is_folder(place) else fs.parent(fs.absolute(place))


def folder_in_repository(name: str) -> str:
    """For a name as `from_pretrained` takes it, which may lack an owner."""
    return hub.Repository(name, None).fetch_matching(_ON_THE_HUB)


def model_files(folders: Iterable[str]) -> dict[str, bytes]:
    """Each kind from the first of `folders` that has it."""
    files: dict[str, bytes] = {}
    for folder in folders:
        names = fs.names_in(folder)
        # A chat template belongs to its tokenizer, which may have one of its own in its config.
        taken = [*files, *_CHAT_TEMPLATE * bool(_matching(files, _TOKENIZER))]
        found = [name for patterns in _SETS if not _matching(taken, patterns) for name in _matching(names, patterns)]
        for inner in _matching(names, _SUBFOLDERS) if has_tokenizer(found) else ():
            found += [f"{inner}/{name}" for name in fs.files_in(fs.join(folder, inner))]
        own = {name: fs.read(path) for name in found if fs.is_file(path := fs.join(folder, name))}
        if any(b'"auto_map"' in content for name, content in own.items() if name.endswith("config.json")):
            code = (name for name in _matching(names, [_CODE]) if name != _NOT_THE_MODELS_CODE)
            own |= {name: fs.read(fs.join(folder, name)) for name in code}
        files = own | files
    return files


def parsed(files: Mapping[str, bytes], name: str, place: str) -> dict[str, Any]:
    try:
        return dict(json_text.loads_file(files[name]))
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{name} is not valid JSON ({error}). Fix or remove it.", path=place) from error


def dumped(config: Mapping[str, Any]) -> bytes:
    return json.dumps(config, indent=2).encode() + b"\n"


def with_dtype(files: dict[str, bytes], dtype: str | None, place: str) -> dict[str, bytes]:
    """Or from_pretrained would cast the weights back."""
    if dtype is None or CONFIG not in files:
        return files
    config = parsed(files, CONFIG, place)
    changed = _with_dtype(config, dtype)
    return files if changed == config else files | {CONFIG: dumped(changed)}


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """A model of several parts has a config for each."""
    parts = {key: each for key, each in config.items() if type(each) is dict and "model_type" in each}
    own = {key: dtype for key in ("dtype", "torch_dtype") if key in config}
    return config | {key: _with_dtype(each, dtype) for key, each in parts.items()} | own
