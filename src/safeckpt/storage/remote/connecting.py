"""From a URL and `storage_options` to a store."""

import errno
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from safeckpt.storage.remote.jitter import spare_global_generator
from safeckpt.storage.remote.secrets import Parts, Secrets
from safeckpt.storage.remote.store import IN_FLIGHT, BlobStore, GoogleStore, Store
from safeckpt.storage.remote.url import Url

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http"}
_STORES = dict.fromkeys(("gs", "gcs"), GoogleStore) | dict.fromkeys(("az", "abfs", "abfss"), BlobStore)


def connect(url: Parts, storage_options: Mapping[str, Any]) -> Url:
    """This makes no request."""
    import fsspec

    extra = _EXTRAS.get(url.scheme)
    if url.scheme not in fsspec.available_protocols() and url.scheme not in fsspec.registry:
        raise ValueError(
            f"{url.public}: fsspec knows no {url.scheme}:// URLs. Check the spelling, or install its package."
        )
    if extra == "s3" and "?versionId=" in url.rest:
        raise ValueError(
            f"{url.public}: a version cannot be named. Open it with fsspec.open, and pass the file object."
        )
    options, secrets = _options_for(url.scheme, storage_options), Secrets(url, storage_options)
    try:
        connected = _with_store(url, options, secrets)
    except ImportError as error:
        fix = f"Run: pip install 'safeckpt[{extra}]'" if extra else secrets.hidden_in(str(error))
        failure: Exception = ImportError(f"{url.public}: a package is missing for {url.scheme}:// URLs. {fix}")
    except Exception as error:
        cause = secrets.hidden_in(f"{type(error).__name__}: {error}")
        failure = OSError(errno.EIO, f"Could not connect ({cause}). Check the URL and storage_options", url.public)
    else:
        spare_global_generator()
        return connected
    raise failure  # out here, so that the error which may quote credentials is not its context


def _with_store(url: Parts, options: dict[str, Any], secrets: Secrets) -> Url:
    import fsspec

    extra = _EXTRAS.get(url.scheme)
    if extra == "http":
        from safeckpt.storage.remote.web import WebStore

        # A signature covers the URL as it is written.
        filesystem = fsspec.filesystem(url.scheme, **{"encoded": bool(url.query)} | options)
        return Url(url.public, WebStore(filesystem, secrets, url), url.rest)
    if extra == "s3":
        from safeckpt.storage.remote.s3 import S3Store

        return Url(url.public, S3Store(fsspec.filesystem("s3", **_for_s3(url, options)), secrets), url.rest)
    filesystem, key = fsspec.core.url_to_fs(f"{url.scheme}://{url.user}{url.rest}{url.query}", **options)
    return Url(url.public, _STORES.get(url.scheme, Store)(filesystem, secrets), key)


def _options_for(scheme: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """As in fsspec's chained URLs, those for one kind of store may stand under its scheme."""
    by_scheme = {
        key: value for key, value in options.items() if key in (*_EXTRAS, scheme) and isinstance(value, Mapping)
    }
    own = next((value for key, value in by_scheme.items() if _EXTRAS.get(key, key) == _EXTRAS.get(scheme, scheme)), {})
    return {key: value for key, value in options.items() if key not in by_scheme} | dict(own)


def _for_s3(url: Parts, options: dict[str, Any]) -> dict[str, Any]:
    from fsspec.config import conf

    if url.user:
        options |= zip(("key", "secret"), map(unquote, url.user[:-1].split(":", 1)), strict=False)
    config = conf.get("s3", {}).get("config_kwargs", {}) | (options.get("config_kwargs") or {})
    # Room for a save, a mirror and a load at once.
    config.setdefault("max_pool_connections", 3 * IN_FLIGHT)
    # As over HTTPS. SHA-256 of every byte, on the client's one thread, is slower than the network.
    config["s3"] = {"payload_signing_enabled": False} | (config.get("s3") or {})
    return options | {"config_kwargs": config, "use_listings_cache": False}
