"""Signatures that only this user can make, with a private key in their home. Loads no torch."""

import hmac
import json
import os
import secrets
from contextlib import suppress
from pathlib import Path

from hpctrain.base import atomic


def sign(content: object) -> str | None:
    """Return the signature of a JSON value, or None if there is no key and none can be stored."""
    key = next(iter(_keys()), None) or _new_key()
    return _signature(key, content) if key else None


def is_signed(content: object, signature: object) -> bool:
    """Whether one of the user's keys has made that signature."""
    given = str(signature).encode(errors="replace")
    return any(hmac.compare_digest(_signature(key, content).encode(), given) for key in _keys())


def _signature(key: bytes, content: object) -> str:
    return hmac.new(key, json.dumps(content, sort_keys=True).encode(), "sha256").hexdigest()


def _folder() -> Path:
    """Return the folder of keys. All count, so jobs that start together may each make one."""
    home = Path(os.environ.get("XDG_DATA_HOME", ""))
    return (home if home.is_absolute() else Path.home() / ".local/share") / "hpctrain/keys"


def _keys() -> list[bytes]:
    keys = []
    with suppress(OSError, RuntimeError):  # The second means that the user has no home.
        for path in sorted(_folder().glob("*.key")):
            with suppress(OSError):
                keys.append(path.read_bytes())
    return list(filter(None, keys))


def _new_key() -> bytes | None:
    key = secrets.token_hex(32).encode()
    try:
        target = _folder() / f"{secrets.token_hex(4)}.key"
        target.parent.mkdir(0o700, parents=True, exist_ok=True)
        (draft := atomic.partial_name(target)).touch(0o600)
        draft.write_bytes(key)
        atomic.publish(draft, target)
    except (OSError, RuntimeError):
        return None
    return key
