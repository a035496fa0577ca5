"""The files of a run folder. Importing loads no torch."""

import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from hpctrain.base import atomic
from hpctrain.base.errors import InputError

FORMAT = 1
# The key of an identity that has the SHA-256 of each source file. The probe judges their changes.
CODE_FILES = "code files"
# The key of a value that has several names, and is the same if any of them is.
KNOWN_BY = "known by"


class DamagedJson(InputError):
    """The file is cut short or garbled."""


class RunFolder:
    """The paths of a run's files, and access to its table of epochs."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.identity = self.path / "run.json"
        self.files = self.path / "files.jsonl"
        self.metrics = self.path / "metrics.jsonl"
        self.summary = self.path / "summary.json"
        self.comparison = self.path / "comparison.json"
        self.model = self.path / "model.pt"
        self.report = self.path / "report.html"
        self.checkpoints = self.path / "checkpoints"
        self.code = self.path / "code"

    def has_checkpoints(self) -> bool:
        return any(self.checkpoints.glob("step-*.pt"))

    def has_results(self) -> bool:
        """Whether there is anything to lose, such as a checkpoint that is set aside."""
        has_epochs = self.metrics.exists() and self.metrics.stat().st_size > 0
        return has_epochs or self.model.exists() or any(self.checkpoints.glob("step-*"))

    def remove_leftovers(self) -> None:
        """Remove the partial files of a killed job. Only the job that owns the folder may do so."""
        for path in (
            self.config,
            self.identity,
            self.files,
            self.metrics,
            self.summary,
            self.model,
        ):
            for leftover in self.path.glob(f".{path.name}.*.partial"):
                leftover.unlink(missing_ok=True)

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the records of the epochs so far, without a last line that is still incomplete."""
        try:
            whole, _, _ = self.metrics.read_text(encoding="utf-8").rpartition("\n")
            records = json.loads(f"[{','.join(whole.splitlines())}]")
        except FileNotFoundError:
            return []
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {self.metrics}: {error}.") from None
        if not all(isinstance(record, dict) and "epoch" in record for record in records):
            raise InputError(f"Cannot read {self.metrics}: a line is not an epoch's.")
        return records

    def read_epoch(self, epoch: int) -> dict[str, Any] | None:
        """Return one epoch's record, if its line is there and whole."""
        with suppress(OSError, ValueError), self.metrics.open("rb") as file:
            line = next(islice(file, epoch - 1, None), b"")
            if line.endswith(b"\n") and isinstance(record := json.loads(line), dict):
                return record if record.get("epoch") == epoch else None
        return None

    def write_metrics(self, records: Iterable[Mapping[str, object]]) -> None:
        atomic.write_text(self.metrics, "".join(map(_line, records)))

    def append_metrics(self, record: Mapping[str, object]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(_line(record))


def read_json(path: Path, newest: int = FORMAT) -> dict[str, Any]:
    """Read one of the folder's JSON files. A missing file gives an empty dict."""
    try:
        found = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError:
        raise DamagedJson(f"Cannot read {path}, which is damaged or cut short.") from None
    if not isinstance(found, dict) or not isinstance(found.get("format"), int):
        raise InputError(f"{path} was not written by hpctrain. Use another folder.")
    if found["format"] > newest:
        raise InputError(f"{path} was written by a newer hpctrain. Upgrade to open it.")
    return found


def write_json(path: Path, content: Mapping[str, object], like: Path | None = None) -> None:
    """Replace a JSON file atomically. A new file gets the permissions of the file `like`."""
    text = json.dumps(strict({"format": FORMAT, **content}), indent=1)
    atomic.write_text(path, text + "\n", like)


def _line(record: Mapping[str, object]) -> str:
    return json.dumps(strict(record)) + "\n"


def strict(value: object) -> object:
    """Replace NaN and infinity with None, since JSON does not have them."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    return [strict(item) for item in value] if isinstance(value, list) else value
