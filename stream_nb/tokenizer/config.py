"""The tokenizer config: the settings that determine the tokens. This does not import numba.

The config is stored with the model. Unlearning is exact only if a record is tokenized as it was
when it was learned, so a model keeps the tokenizer version with which it was created.
"""

from dataclasses import replace

import msgspec

from stream_nb.errors import UsageError
from stream_nb.settings import TOKENIZER_VERSION, FieldKind, Settings

UPGRADE_HINT = (
    f"Tokenizer version {TOKENIZER_VERSION} matches more spellings of field names and values. To "
    "move to it, run a worker with a new --model and --output, which learns from the start of the "
    "topics, and send again any file that they no longer hold."
)


class TokenizerConfig(msgspec.Struct, omit_defaults=True):
    fields: tuple[tuple[str, FieldKind], ...]
    version: int = 1
    embed: tuple[str, ...] = ()
    embedding_model: str | None = None
    embedding_digest: str | None = None

    def has_same_embeddings(self, other: TokenizerConfig) -> bool:
        """Return whether both embed the same fields, and not with different sentence models."""
        digests = {self.embedding_digest, other.embedding_digest} - {None}
        return set(self.embed) == set(other.embed) and len(digests) < 2


def serialize_tokenizer_config(settings: Settings) -> str:
    """Return the tokenizer config of `settings` as JSON."""
    config = TokenizerConfig(
        settings.fields,
        settings.tokenizer_version,
        settings.embed,
        settings.embedding_model,
        settings.embedding_digest,
    )
    return msgspec.json.encode(config).decode()


def parse_tokenizer_config(config: str) -> TokenizerConfig:
    """Return the serialized `config`. Raise `UsageError` if its version is unknown."""
    parsed = msgspec.json.decode(config, type=TokenizerConfig)
    if not 1 <= parsed.version <= TOKENIZER_VERSION:
        raise UsageError(
            f"The model has tokenizer version {parsed.version}, but this release supports 1 to "
            f"{TOKENIZER_VERSION}. Upgrade stream-nb, or use a different --model."
        )
    return parsed


def apply_tokenizer_config(settings: Settings, config: str) -> Settings:
    """Return a copy of `settings` that tokenizes as the serialized `config` specifies.

    `settings.embedding_model` is kept, since it may locate another copy of the same files.
    """
    parsed = parse_tokenizer_config(config)
    if settings.embed and set(settings.embed) != set(parsed.embed):
        raise UsageError(
            f"--embed mismatch: stored {list(parsed.embed)}, got {list(settings.embed)}. "
            "Omit --embed, or use a different --model."
        )
    return replace(
        settings,
        fields=parsed.fields,
        tokenizer_version=parsed.version,
        embed=parsed.embed,
        embedding_model=settings.embedding_model or parsed.embedding_model,
        embedding_digest=parsed.embedding_digest,
    )
