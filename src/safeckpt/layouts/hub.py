"""`hf://owner/name[@revision][/file]`, through huggingface_hub and its cache."""

import errno
import glob
import os
import posixpath
import re
from collections.abc import Iterable
from urllib.parse import unquote

from safeckpt.format.index import CONFIGS, WEIGHT_NAMES, parse_index
from safeckpt.runtime.log import logger
from safeckpt.storage import fs
from safeckpt.storage.locations import HUB

_URL = re.compile(r"hf://(?P<repository>[^/@]+/[^/@]+)(@(?P<revision>refs/(pr|convert)/[^/]+|[^/]+))?(/(?P<file>.*))?")


def is_named_by(f: object) -> bool:
    return isinstance(f, str) and f.startswith(HUB)


def behind_cache_entry(folder: str) -> str:
    """The current snapshot, if `folder` is a `models--owner--name` folder of the Hub cache."""
    snapshots, main = fs.join(folder, "snapshots"), fs.join(folder, "refs", "main")
    is_entry = fs.is_local(folder) and fs.is_folder(snapshots) and fs.is_file(main)
    if not is_entry or not set(WEIGHT_NAMES).isdisjoint(fs.listdir(folder)):
        return folder
    commit = fs.read(main).decode().strip()
    return fs.join(snapshots, commit) if commit in fs.listdir(snapshots) else folder


def _parsed(url: str) -> tuple["Repository", str]:
    match = _URL.fullmatch(url)
    if match is None or ".." in url.split("/"):
        raise ValueError(f"{url!r} is not of the form hf://owner/name[@revision][/file].")
    repository = Repository(match["repository"], match["revision"] and unquote(match["revision"]))
    return repository, (match["file"] or "").strip("/")


def download_matching(url: str, patterns: Iterable[str]) -> str:
    """The local folder with those files of the repository, or of its subfolder."""
    repository, file = _parsed(url)
    folder = posixpath.dirname(file) if file.endswith((".json", ".safetensors", ".bin", ".pt", ".pth")) else file
    return os.path.join(
        repository.fetch_matching(posixpath.join(glob.escape(folder), each) for each in patterns), folder
    )


def download(url: str) -> str:
    """The local path of the checkpoint. Of a repository, only its configs and one set of weights are fetched."""
    repository, file = _parsed(url)
    for name in repository.likely(([file] if file else []) + [posixpath.join(file, name) for name in WEIGHT_NAMES]):
        path = repository.fetch([name])
        if not os.path.isfile(found := os.path.join(path, name)):
            continue
        folder = posixpath.dirname(name)
        further = [] if name == file else list(CONFIGS)
        if name.endswith(".json"):
            with open(found, "rb") as index:
                further += parse_index(found, index.read()).shards
        if further:
            repository.fetch(posixpath.join(folder, other) for other in further)
        return found
    raise FileNotFoundError(
        errno.ENOENT, "No such file and no weights under a usual name. Name the file: hf://owner/name/file", url
    )


class Repository:
    def __init__(self, name: str, revision: str | None) -> None:
        self._name = name
        self._revision = revision

    def likely(self, files: list[str]) -> list[str]:
        """Those of `files` that the repository has, or all of them if it cannot be asked."""
        from huggingface_hub import list_repo_files

        try:
            present = set(list_repo_files(self._name, revision=self._revision))
        except Exception as error:  # `fetch` then finds them in the cache, or raises the Hub's own error
            logger.debug("Could not list %s: %s", self._name, error)
            return files
        return [file for file in files if file in present]

    def fetch(self, files: Iterable[str]) -> str:
        """Bring those of `files` that exist into the cache, and return the snapshot's folder."""
        return self.fetch_matching(map(glob.escape, files))

    def fetch_matching(self, patterns: Iterable[str]) -> str:
        from huggingface_hub import snapshot_download

        folder = str(snapshot_download(self._name, revision=self._revision, allow_patterns=list(patterns)))
        self._revision = os.path.basename(folder)  # a branch may move between calls; a commit does not
        return folder
