"""A repository on the Hugging Face hub, read at one commit."""

from pathlib import Path


class Repository:
    """The hub's cache keeps each commit's files in a folder named after the commit, so the first file pins the rest."""

    def __init__(self, name: str, revision: str | None, first_file: str) -> None:
        try:
            import huggingface_hub
            from huggingface_hub import errors
        except ImportError as error:
            raise ImportError(f'There is no folder {name}. To fetch it from the hub: pip install "jaxq[hf]"') from error
        self._hub, self._errors, self._name, self._revision = huggingface_hub, errors, name, revision
        self._found: dict[str, Path | None] = {}
        self.failures: dict[str, str] = {}  # by file, why the hub did not give it
        self._may_be_offline = False
        if (path := self.find(first_file)) is None:
            raise FileNotFoundError(f"There is no folder {name}. {self.failures[first_file]}")
        self._snapshot, self._revision = path.parent, path.parent.name

    def find(self, file: str) -> Path | None:
        """Offline or behind a mirror, a file that the repository lacks fails like any other."""
        if file not in self._found:
            errors, self._found[file] = self._errors, None
            try:
                self._found[file] = Path(self._hub.hf_hub_download(self._name, file, revision=self._revision))
            except (errors.EntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError) as error:
                self.failures[file] = f"The hub did not give {file}: {error}"
                self._may_be_offline |= isinstance(error, errors.LocalEntryNotFoundError)
        return self._found[file]

    def file_names(self) -> list[str]:
        """If the hub does not answer, those that were fetched earlier."""
        cached = [path.name for path in self._snapshot.iterdir()]
        if self._may_be_offline and any(name.endswith(".safetensors") for name in cached):
            return cached
        try:
            return self._hub.list_repo_files(self._name, revision=self._revision)
        except (self._errors.HfHubHTTPError, self._errors.OfflineModeIsEnabled):
            return cached
