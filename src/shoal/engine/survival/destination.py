"""Where the state is saved if the job cannot go on. That must not spoil the script's own saves."""

import inspect
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal.checkpoint.format.commit import FOLDER_NAME
from shoal.checkpoint.load.loader import Loaded

_SUBFOLDER = "rescued"


@dataclass
class Destination:
    """A rank that joins gets the fields from rank 0."""

    resumed_from: str = ""  # The folder that the script loads from as it starts.
    saved_in: str = ""  # The latest.
    has_extra: bool = False  # Whether it resumes with variables that only it can save.

    def __post_init__(self) -> None:
        self.extra: Any = None  # Those, if whoever has set this keeps them current.

    def note_load(self, root: Path, loaded: Loaded | None) -> None:
        if not loaded or (loaded.path != root and FOLDER_NAME.fullmatch(loaded.path.name)):
            self.resumed_from = str(root)
            # Before its first save, only its code shows that it will ask for them.
            frame = next(
                frame
                for frame, _ in traceback.walk_stack(inspect.currentframe())
                if not frame.f_globals.get("__name__", "").startswith("shoal.")
            )
            has_saved_any = bool(loaded and loaded.extra is not None)
            self.has_extra |= has_saved_any or "extra" in frame.f_code.co_names

    def note_save(self, root: Path, extra: Any) -> None:
        self.saved_in = str(root)
        self.has_extra |= extra is not None and self.saved_in == self.resumed_from

    @property
    def is_resumable(self) -> bool:
        return bool(self.resumed_from) and (not self.has_extra or self.extra is not None)

    def find(self) -> str:
        """It is empty if the script has named no folder."""
        root = self.resumed_from or self.saved_in
        return root if self.is_resumable or not root else str(Path(root, _SUBFOLDER))

    def describe(self, step: int) -> str:
        saved = f"Step {step} is saved in {self.find()}."
        if self.resumed_from and not self.is_resumable:
            return f"{saved} As that lacks the script's `extra`, it resumes from its own last save."
        return saved
