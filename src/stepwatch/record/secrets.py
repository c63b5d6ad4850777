"""Masks what looks like a token or a password. People share run folders."""

import re

MASK = "***"

_SECRET_WORDS = frozenset(
    {"apikey", "auth", "authorization", "bearer", "cookie", "credential", "credentials", "creds"}
    | {"dsn", "key", "pass", "passphrase", "passwd", "password", "pat", "pw", "pwd", "secret"}
    | {"secrets", "sig", "signature", "token", "webhook"}
)
_SECRET_ENDING = re.compile(r"(passw(or)?d|secret|token|(api|access|secret|private)key)$")
# As in --pad-token or --metric-key-prefix: about the model, and worth keeping.
_HARMLESS_WORDS = frozenset(
    {"bos", "cls", "eos", "mask", "pad", "sep", "unk", "max", "min", "num", "per", "dim", "len"}
    | {"length", "size", "file", "path", "dir", "dropout", "metric", "label", "text", "sort"}
)

_VALUE = r"""("[^"]*"|'[^']*'|(?:(?:bearer|basic)\s+)?[^\s&;,"']+)"""
_NAMED = re.compile(r"""(?<![\w.-])([\w.-]+)(["']?\s*[=:]\s*|(?<=\w)\s+(?!-))""")
_VALUE_AT = re.compile(_VALUE, re.IGNORECASE)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")
_KNOWN_TOKEN = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{16,}|(?:gh[pousr]|github_pat|wandb_v\d)_\w{16,}"
    r"|(?:sk|glpat|xox[a-z])-[\w-]{16,}|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}"
    r"|eyJ[\w-]{8,}\.[\w-]+\.[\w-]*)"
)
_LONG_WORD = re.compile(r"(?<![\w/.+-])[A-Za-z0-9+]{32,}={0,2}(?![\w/.+-])")


def mask_arguments(arguments: list[str]) -> list[str]:
    masked: list[str] = []
    value_is_secret = False
    for argument in arguments:
        name, equals, value = argument.partition("=")
        is_name = re.fullmatch(r"[\w.+-]+", name) is not None and _names_secret(name)
        if value_is_secret and not argument.startswith("--"):
            masked.append(MASK)
        elif is_name and value:
            masked.append(f"{name}={MASK}")
        else:
            masked.append(_mask_within(argument))
        value_is_secret = is_name and not equals and name.startswith("-")
    return masked


def _names_secret(name: str) -> bool:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    if _HARMLESS_WORDS.intersection(words) and not re.search(r"(?i)passw|secret", name):
        return False
    return any(word in _SECRET_WORDS or _SECRET_ENDING.search(word) for word in words)


def _mask_within(text: str) -> str:
    """For an argument that holds more: a shell command, a URL or JSON."""
    for named in reversed(list(_NAMED.finditer(text))):
        name, separator = named.groups()
        takes_value = separator.strip() or name.startswith("-") or name.lower() == "bearer"
        if takes_value and _names_secret(name) and (value := _VALUE_AT.match(text, named.end())):
            text = text[: value.start()] + MASK + text[value.end() :]
    text = _KNOWN_TOKEN.sub(MASK, _URL_LOGIN.sub(MASK, text))
    return _LONG_WORD.sub(lambda word: MASK if re.search(r"\d", word[0]) else word[0], text)
