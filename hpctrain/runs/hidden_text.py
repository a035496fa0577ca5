"""Text of a user's objects, which may be a secret, and is stored only as a salted digest."""

import hashlib
import json
import secrets
from dataclasses import dataclass, field

_ROUNDS = 20_000  # so that guessing is slow


@dataclass(frozen=True)
class Hidden:
    """A plain value that a resume must match. JSON refuses it, so it is never written out."""

    value: object = field(repr=False)

    def stored(self) -> dict[str, str]:
        salt = secrets.token_hex(8)
        return {"salt": salt, "digest": self._digest(salt)}

    def matches(self, stored: object) -> bool:
        """Compare with what `run.json` holds: a digest, or in older runs the value itself."""
        if isinstance(stored, dict):
            return stored.get("digest") == self._digest(str(stored.get("salt")))
        return json.dumps(stored) == json.dumps(self.value)

    def _digest(self, salt: str) -> str:
        text = json.dumps(self.value).encode()
        return hashlib.pbkdf2_hmac("sha256", text, salt.encode(), _ROUNDS, 16).hex()
