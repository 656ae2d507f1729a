"""Finds a model's files in a folder or on the hub, and says what to do when it cannot."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, errors, get_cached_repo_tree, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from triptych.errors import StartupError
from triptych.models.digests import digest_text
from triptych.models.pooling import MODULES_FILE, NESTED_FILES

SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]
HOW_TO_LOG_IN = "set HF_TOKEN to a token of an account that may read it, or run `hf auth login`"


class Snapshot:
    """One version of a model's files: a folder, or one commit of a repository on the hub.

    Only the small files are downloaded at first.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.commit: str | None = None  # a folder has none
        self.folder = Path(name).expanduser()
        if not self.folder.is_dir():
            with disable_progress_bars():
                self.folder = _download(name, revision, SMALL_FILES)
                if (self.folder / MODULES_FILE).exists():
                    _download(name, self.folder.name, NESTED_FILES, ignored="*/*/*")
            self.commit = self.folder.name

    def weights_origins(self) -> list[str]:
        """What names a hub model's weights exactly. The second outlasts a commit to its README."""
        origins = [self.commit] if self.commit else []
        with suppress(errors.CachedRepoTreeNotFoundError):  # an offline copy may lack the listing
            files = get_cached_repo_tree(self.name, revision=self.commit)
            blobs = [(each.path, each.blob_id) for each in files if ".safetensors" in each.path]
            origins += [digest_text(repr(sorted(blobs)))] if blobs else []
        return origins

    def fetch(self, *patterns: str) -> None:
        """Bring the matching files into `folder`, from the commit that the small ones came from."""
        if self.commit:
            _download(self.name, self.commit, [*SMALL_FILES, *patterns])


def _download(name: str, revision: str | None, patterns: list[str], ignored: str = "*/*") -> Path:
    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns=ignored
            )
        )
    except Exception as error:  # the hub client raises its own, httpx's and the system's
        raise StartupError(_explain(error, name, revision)) from error


def _explain(error: BaseException, name: str, revision: str | None) -> str:
    page = f"{constants.ENDPOINT}/{name}"
    match error:
        case errors.GatedRepoError():
            return f"{name} is gated. Ask for access at {page}, and then {HOW_TO_LOG_IN}"
        case errors.RepositoryNotFoundError():
            return (
                f"{name} is not a folder, and the hub shows no such model. Check its spelling. "
                f"If it is private, {HOW_TO_LOG_IN}"
            )
        case errors.RevisionNotFoundError():
            return (
                f"{name} has no revision {revision!r}. "
                f"Choose a branch, a tag or a commit from {page}/tree/main"
            )
        case errors.HFValidationError():
            return f"{name} is not a folder, nor a hub name such as owner/model. Check the path"
        case errors.LocalEntryNotFoundError() if constants.HF_HUB_OFFLINE:
            return (
                f"{name} is not a folder, nor wholly in the cache at revision "
                f"{revision or 'main'!r}, and HF_HUB_OFFLINE is set. Unset it to download the model"
            )
        case errors.LocalEntryNotFoundError():
            return (
                f"{name} is not a folder, and cannot be fetched from the hub at "
                f"{constants.ENDPOINT} ({error.__cause__ or error}). Check the network, "
                "HTTPS_PROXY and HF_ENDPOINT, or download the model elsewhere and give its folder"
            )
    return f"{name} is not a folder, and cannot be fetched from the hub: {error}"
