"""Where requests go, with which credentials, and how those are kept out of all text."""

import base64
import ipaddress
import os
import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from torch_kband.settings import Settings

OPENAI_URL = "https://api.openai.com/v1"
HIDDEN = "[hidden]"
# Shorter keys are placeholders for local servers, and hiding an "x" or "none" would damage a kernel.
MIN_SECRET_IN_REPLY = 8
MIN_SECRET_IN_PATH = 16


@dataclass(frozen=True)
class Address:
    origin: str  # scheme, host and port: the only part that messages show
    url: str = field(repr=False)
    authorization: str | None = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)

    @staticmethod
    def of(settings: Settings) -> "Address":
        key = settings.llm_api_key
        if key is None and settings.llm_model is not None and settings.llm_base_url is None:
            key = os.environ.get("OPENAI_API_KEY", "").strip() or None
        base = urlsplit(settings.llm_base_url or OPENAI_URL)
        user, password = unquote(base.username or ""), unquote(base.password or "")
        basic = base64.b64encode(f"{user}:{password}".encode()).decode() if user or password else None
        origin = f"{base.scheme}://{base.netloc.rpartition('@')[2]}"
        path = base.path.rstrip("/").removesuffix("/chat/completions")

        found = [key, basic, password or user, base.password, base.query]
        found += [value for _, value in parse_qsl(base.query)]
        found += [segment for segment in path.split("/") if len(segment) >= MIN_SECRET_IN_PATH]
        spellings = {s for text in found if text for s in (text, quote(text, safe=""), text.replace("/", "\\/"))}
        return Address(
            origin,
            f"{origin}{path}/chat/completions{'?' if base.query else ''}{base.query}",
            f"Bearer {key}" if key else f"Basic {basic}" if basic else None,
            tuple(sorted(spellings, key=len, reverse=True)),
        )

    @property
    def is_local(self) -> bool:
        host = urlsplit(self.origin).hostname or ""
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return host == "localhost"
        return address.is_loopback or address.is_unspecified

    def hide(self, text: str) -> str:
        for secret in self.secrets:
            if len(secret) >= MIN_SECRET_IN_REPLY:
                text = text.replace(secret, HIDDEN)
        return text

    def quote(self, text: str) -> str:
        """The server's words as one short line that is safe to print."""
        text = self.hide(text)
        for secret in self.secrets:
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", HIDDEN, text)
        text = re.sub(r"\S*\*{4,}\S*", HIDDEN, text[:1000])  # a masked key still shows its ends
        line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
        return line if len(line) <= 200 else line[:200] + "..."
