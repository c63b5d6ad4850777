"""Masks what looks like a token or a password. People share run folders."""

import re
from collections.abc import Mapping

MASK = "***"

_SECRET_WORD = re.compile(
    r"auth(orization)?|bearer|cookie|cred(ential)?s?|dsn|keys?|pass(phrase)?|pat|pwd?|sig(nature)?"
    r"|webhook|\w*(passw(or)?d|secret|token|(api|access|secret|private)key)|secrets|passwords"
)
# The last word says what an option holds, unless it is one of these.
_SUFFIXES = frozenset({"header", "id", "json", "str", "string", "url", "value"})
# As in --pad-token and --sort-key: about the model, and worth keeping.
_HARMLESS_BEFORE = frozenset(
    {"bos", "cls", "eos", "mask", "pad", "sep", "start", "unk", "max", "new", "num", "per"}
    | {"first", "image", "input", "label", "metric", "output", "second", "sort", "target", "text"}
)
_FLAG_PREFIXES = frozenset({"use", "no", "with", "without"})
_NAMES_A_COMMIT = re.compile(r"(?i)rev(ision)?\b|commit|sha|hash")

_NAME = re.compile(r"[\w.+-]+")
_NAMED = re.compile(r"""(?<![\w.-])([\w.-]+)(["']?\s*[=:]\s*|(?<=\w)\s+(?!-))""")
_NAMED_STRING = re.compile(r"""(?<![\w.-])([\w.-]+)["'\]]*\s*[=:]\s*[bf]?(["'])(.+?)\2""")
_VALUE = re.compile(r"""(?i)"[^"]*"|'[^']*'|(?:(?:bearer|basic)\s+)?[^\s&;,"']+""")
_URL_SECRET = re.compile(
    r"(?<=://)(?:[^/\s:@]+:(?!\d+/)\S+|[^/\s]+)(?=@)|(?<=hooks\.slack\.com/)\S+|(?<=/webhooks/)\S+"
)
_URL_PATH = re.compile(r"""(?:https?://[^/\s]+|url: )(/[^\s"'?]+)""")  # requests prints the second
_LONG_RUN = re.compile(r"[A-Za-z0-9]{20,}")
_KNOWN_TOKEN = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{16,}|(?:gh[pousr]|github_pat|wandb_v\d)_\w{16,}"
    r"|(?:sk|glpat|xox[a-z])-[\w-]{16,}|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}"
    r"|eyJ[\w-]{8,}\.[\w-]+\.[\w-]*)"
)
_LONG_WORD = re.compile(r"(?<![\w/.+-])(?=[A-Za-z+]*\d)[A-Za-z0-9+]{32,}={0,2}(?![\w/.+-])")
# As in "wrong password 'hunter2'". Other words in quotes after `key` are most often a dict's keys.
_AFTER_A_SECRETS_NAME = re.compile(
    r"(?i)\b(password|passphrase|secret|token|api[ _]key)\b(?: \w+){0,2}:? "
    r"""["']([^"'\n]{6,})["']"""
)
# As subprocess prints a command: ['login', '--token', 'abc'].
_IN_A_LIST = re.compile(r"""["'](--?[\w.-]+)["'],\s*["']([^"'-][^"']*)["']""")
_IN_A_HEADER = re.compile(r"(?i)(?<=authorization: )(?:bearer|basic) [\w.+/=-]+")
_FOLDERS = frozenset({"PWD"})
_SHORTEST_SECRET = 6  # characters. A shorter value would be found in any number or word
_LONGEST_MESSAGE = 8000  # characters, which bounds the time that the patterns take


def mask_arguments(arguments: list[str]) -> list[str]:
    masked: list[str] = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        name, _, value = argument.partition("=")
        if _takes_secret(previous) and not argument.startswith("--"):
            masked.append(MASK)
        elif value and _NAME.fullmatch(name) and _names_secret(name):
            masked.append(f"{name}={MASK}")
        else:
            named_by = name if value else previous
            is_commit = _NAME.fullmatch(named_by) and _NAMES_A_COMMIT.search(named_by)
            masked.append(
                argument if is_commit and (value or name).isalnum() else _mask_in(argument)
            )
    return masked


def mask_code(line: str) -> str:
    """A line of Python with its secrets masked. Only strings can be secrets there."""
    for named in reversed(list(_NAMED_STRING.finditer(line))):
        if _names_secret(named[1]):
            line = line[: named.start(3)] + MASK + line[named.end(3) :]
    line = _IN_A_HEADER.sub(MASK, _IN_A_LIST.sub(_masked_if_named, line))
    return _mask_tokens(_URL_SECRET.sub(MASK, line))


def mask_message(text: str, variables: Mapping[str, str]) -> str:
    """An error's message with its secrets masked, including those in environment variables."""
    for name, value in variables.items():
        if len(value) >= _SHORTEST_SECRET and name not in _FOLDERS and _names_secret(name):
            text = text.replace(value, MASK)
    text = _AFTER_A_SECRETS_NAME.sub(_masked_if_named, text[:_LONGEST_MESSAGE])
    return _mask_in(_IN_A_LIST.sub(_masked_if_named, text))


def _masked_if_named(found: re.Match[str]) -> str:
    is_secret = _takes_secret(found[1]) if found[1].startswith("-") else _names_secret(found[1])
    return (
        found[0][: found.start(2) - found.start()] + MASK + found[0][-1] if is_secret else found[0]
    )


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _names_secret(name: str) -> bool:
    words = _words(name)
    while len(words) > 1 and words[-1] in _SUFFIXES:
        words.pop()
    if not words:
        return False
    if any(re.search("passw|secret", word) for word in words):
        return words[-1] not in ("file", "path", "dir")
    is_harmless = len(words) > 1 and words[-2] in _HARMLESS_BEFORE
    return not is_harmless and _SECRET_WORD.fullmatch(words[-1]) is not None


def _takes_secret(word: str) -> bool:
    """Whether the next argument is a secret, as after `--token` or `wandb.api_key`."""
    if not (_NAME.fullmatch(word) and _names_secret(word)) or _words(word)[0] in _FLAG_PREFIXES:
        return False
    return word.startswith("-") or len(_words(word)) > 1 or word.lower() == "bearer"


def _mask_in(text: str) -> str:
    """Mask the secrets inside one argument, such as a shell command, a URL or JSON."""
    text = _URL_SECRET.sub(MASK, text)
    for named in reversed(list(_NAMED.finditer(text))):
        name, separator = named.groups()
        is_secret = _names_secret(name) if separator.strip() else _takes_secret(name)
        if is_secret and (value := _VALUE.match(text, named.end())):
            text = text[: value.start()] + MASK + text[value.end() :]
    return _mask_tokens(text)


def _mask_tokens(text: str) -> str:
    """Those that have no name beside them."""
    return _LONG_WORD.sub(MASK, _KNOWN_TOKEN.sub(MASK, _URL_PATH.sub(_masked_path, text)))


def _masked_path(url: re.Match[str]) -> str:
    """A webhook's key is a part of its path. A commit's hash has only one case, and is kept."""
    parts = (
        MASK if any(x not in (x.lower(), x.upper()) for x in _LONG_RUN.findall(part)) else part
        for part in url[1].split("/")
    )
    return url[0].removesuffix(url[1]) + "/".join(parts)
