"""The files of a training run, and keeping other runs and other people's files apart from them."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from efpn_d2.core.errors import UserError
from efpn_d2.core.files import fingerprint, json_text, make_folder, read_json, safe_name, write_text
from efpn_d2.core.outputs import RECEIPTS, adopt, numbered
from efpn_d2.inference.graphs import ModelFile

FINAL, BEST, MODEL_FILE = "model_final.pth", "model_best.pth", "model.safetensors"
CONFIG_FILE, METRICS_FILE, LOSS_PLOT, POINTER = "config.yaml", "metrics.json", "losses.png", "last_checkpoint"
REPORT_FILES = (
    "Task1.zip",
    "Task2.zip",
    "scores.json",
    "precision_recall.png",
    "confusion.png",
    "detections.jpg",
    "worst_scenes.jpg",
)
OF_THE_RUN = ("run",)  # the sources, in the sense of `outputs`, of a run's own files
CHECKPOINT_KEY = "efpn_checkpoint"  # in a run's model file: the fingerprint of the checkpoint with its weights
_OWNER_VERSION = 1
_TRAINED_HERE = "trained here"
_LOCK_PATIENCE = 2  # seconds, for a killed run to let go


def is_periodic(name: str) -> bool:
    return re.fullmatch(r"model_\d+\.pth", name) is not None


def model_file_of(model: Path) -> ModelFile | None:
    """`model` itself if it is one. For a run, the one that holds the weights of its newest checkpoint."""
    newest = RunFolder(model).trained_model() if model.is_dir() else model
    if not (newest and newest.is_file()):
        return None
    if newest.suffix.lower() == ".safetensors":
        return ModelFile(newest)
    if model.is_dir():
        with suppress(UserError):  # the checkpoint will do without it
            file = ModelFile(model / MODEL_FILE)
            return file if file.metadata.get(CHECKPOINT_KEY) == fingerprint(newest) else None
    return None


class RunFolder:
    """An OUTPUT_DIR. It belongs to the run that trained in it, or else to the weights that were scored in it."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._owner_file = self.path / RECEIPTS / "owner"
        self._lock_file = self.path / RECEIPTS / "lock"

    def periodic_checkpoints(self) -> list[Path]:
        """Oldest first."""
        return sorted(path for path in self.path.glob("model_*.pth") if is_periodic(path.name))

    def latest_checkpoint(self) -> Path | None:
        """Found by name, not through `last_checkpoint`: a kill can fall between writing the two."""
        periodic = self.periodic_checkpoints()
        if periodic:
            return periodic[-1]
        return self.path / FINAL if (self.path / FINAL).exists() else None

    def has_trained_past(self, steps: int) -> bool:
        """Whether a periodic checkpoint has more than this many steps."""
        return any(int(path.stem.removeprefix("model_")) >= steps for path in self.periodic_checkpoints())

    def trained_model(self) -> Path | None:
        """The weights that stand for this run: the newest that it saved."""
        model = self.path / MODEL_FILE
        return self.latest_checkpoint() or (model if model.exists() else None)

    def refuse_if_busy(self) -> None:
        if self._lock_file.exists():
            with self._locked():
                pass

    def refuse_if_used(self) -> None:
        """For a run that is about to start from step 0."""
        if self.trained_model() or (self.path / BEST).exists():
            raise UserError(
                f"{self.path} already holds a run. Add --resume to continue it, or choose another OUTPUT_DIR."
            )
        foreign = [name for name in (METRICS_FILE, POINTER) if (self.path / name).exists()]
        if foreign and self._owner() != _TRAINED_HERE:
            raise UserError(f"{self.path} holds a {foreign[0]} that a run would replace. Choose another OUTPUT_DIR.")

    @contextmanager
    def training(self) -> Iterator[None]:
        """Keep every other run out of the folder for as long as the block lasts."""
        make_folder(self._lock_file.parent)
        with self._locked():
            yield

    def claim_for_training(self) -> None:
        if self._owner() is None and self.trained_model():
            self._adopt_files_of_release_0_2()
        self._set_owner(_TRAINED_HERE)

    def claim_for_scoring(self, weights: Path) -> Path:
        """The folder for the scores of `weights`: this one, or one inside it if this one has another model's."""
        home = weights.resolve().parent
        if home == self.path.resolve():
            if self._owner() is None:
                self.claim_for_training()
            return self.path
        model = home if RunFolder(home).latest_checkpoint() else weights.resolve()
        owner = hashlib.sha256(bytes(model)).hexdigest()[:16]
        inner = (RunFolder(self.path / name) for name in numbered(safe_name(model.stem)))
        folder = self if self._is_open_to(owner) else next(each for each in inner if each._is_open_to(owner))
        folder._set_owner(owner)
        return folder.path

    def _is_open_to(self, owner: str) -> bool:
        return self._owner() == owner or (self._owner() is None and not self.trained_model())

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            lock = FileLock(self._lock_file).acquire(timeout=_LOCK_PATIENCE)
        except Timeout:
            raise UserError(f"Another run is training in {self.path}. Choose another OUTPUT_DIR.") from None
        with lock:
            yield

    def _owner(self) -> str | None:
        return read_json(self._owner_file)["owner"] if self._owner_file.exists() else None

    def _set_owner(self, owner: str) -> None:
        write_text(self._owner_file, json_text({"format_version": _OWNER_VERSION, "owner": owner}))

    def _adopt_files_of_release_0_2(self) -> None:
        """It wrote no receipts. config.yaml is left to the trainer, which can tell whether it was edited."""
        reports = [path for name in REPORT_FILES for path in self.path.glob(f"eval/*/{name}")]
        for path in (self.path / MODEL_FILE, self.path / LOSS_PLOT, *reports):
            if path.is_file():
                adopt(path)
