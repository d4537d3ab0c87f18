"""Gets a checkpoint's files from the Hugging Face hub, or from its cache."""

import re
import sys
from pathlib import Path

from hotloop._backends.memory import format_bytes
from hotloop._errors import FileError

WEIGHTS_FILE, CONFIG_FILE = "model.safetensors", "config.json"
_USUAL_OWNER, _USUAL_TAG = "timm", "a1_in1k"
_NAME = re.compile(r"(?:([\w][\w.-]*)/|(?=resnet(?!9$)[0-9]))([\w][\w.-]*)", re.IGNORECASE)
_SECONDS_TO_ANSWER = 5


def repository_of(name: str) -> str | None:
    """From "resnet18", "resnet18.tv_in1k" or "OWNER/NAME". None for any other text."""
    if not (match := _NAME.fullmatch(name.strip())):
        return None
    owner, own = match.groups()
    if owner not in (None, _USUAL_OWNER):
        return match[0]
    return f"{_USUAL_OWNER}/{own.lower()}" + ("" if "." in own else f".{_USUAL_TAG}")


def hub_file(repository: str, name: str) -> Path:
    """A file that is in the cache is used as it is, so only the first run needs a network."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    if isinstance(cached := hub.try_to_load_from_cache(repository, name), str):
        return Path(cached)
    try:
        # A download tries again for a long time, so this asks first.
        url = hub.hf_hub_url(repository, name)
        size = hub.get_hf_file_metadata(url, timeout=_SECONDS_TO_ANSWER).size
        if name == WEIGHTS_FILE:
            what = f"{repository} ({format_bytes(size or 0)})"
            print(f"Downloading {what} to {hub.constants.HF_HUB_CACHE}.", file=sys.stderr)
        return Path(hub.hf_hub_download(repository, name, etag_timeout=_SECONDS_TO_ANSWER))
    except errors.OfflineModeIsEnabled:
        cause = "HF_HUB_OFFLINE is set, and it is not in the cache"
    except errors.RepositoryNotFoundError:
        cause = "it has no such model, or that needs a token, and nor is there such a local file"
    except errors.RemoteEntryNotFoundError:
        cause = f"it has no {name}, as timm's checkpoints do"
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    raise FileError(
        f"cannot download {repository} from the Hugging Face hub: {cause}. Either give a local "
        f"file: put {WEIGHTS_FILE} and {CONFIG_FILE} from {hub.constants.ENDPOINT}/{repository} in "
        "a folder, and pass its path as --model (model=). Or train from scratch, with --model "
        "cifar --augment flip,crop"
    )
