"""A place in a store."""

from typing import Any

from safeckpt.storage.common.interface import Storage


class Url(str):
    """As text it has no credentials, so any message may show it. `storage.fs` makes one from another."""

    storage: Storage[Any]
    key: str

    def __new__(cls, text: str, storage: Storage[Any], key: str) -> "Url":
        url = super().__new__(cls, text)
        url.storage, url.key = storage, key.rstrip("/")
        return url

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def child(self, name: str) -> "Url":
        return Url(f"{self.rstrip('/')}/{name}", self.storage, f"{self.key}/{name}") if name else self

    @property
    def parent(self) -> "Url":
        """With a slash at its end, which is all that shows a folder on the web."""
        return Url(f"{self.rstrip('/').rpartition('/')[0]}/", self.storage, self.key.rpartition("/")[0])
