"""A sentence model, run by onnxruntime. The extra `embeddings` is imported only to load one."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from stream_nb.errors import UsageError
from stream_nb.extras import require_extra
from stream_nb.native.arrays import Float64Array
from stream_nb.settings import DEFAULT_EMBEDDING_MODEL, Settings

#: In order of preference. Quantized weights are a quarter of the size, and faster.
_WEIGHT_FILES = (
    "onnx/model_quantized.onnx",
    "model_quantized.onnx",
    "onnx/model.onnx",
    "model.onnx",
)
_TOKENIZER_FILES = ("tokenizer.json",)
#: The rest of a text is not embedded, which bounds the time for each.
_MAX_TOKENS = 128
_MAX_CHARACTERS = 16 * _MAX_TOKENS
_POOLED_OUTPUT = "sentence_embedding"
_DIGEST_DIGITS = 16


class SentenceModel:
    """Threads may share an instance."""

    def __init__(self, source: str) -> None:
        """Load `source`: a directory, or else a name on the Hugging Face hub."""
        with require_extra("embeddings", "--embed"):
            import huggingface_hub  # noqa: F401
            import onnxruntime  # type: ignore[import-untyped]
            import tokenizers

        weights_path = _find_file(source, _WEIGHT_FILES)
        tokenizer_path = _find_file(source, _TOKENIZER_FILES)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # one short text does not keep a thread pool busy
        try:
            tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer_path))
            tokenizer.padding = None
            tokenizer.truncation = tokenizers.Truncation(max_length=_MAX_TOKENS)
            self._tokenizer = tokenizer.compile()
            self._session = onnxruntime.InferenceSession(
                weights_path, options, providers=["CPUExecutionProvider"]
            )
            self._input_names = [node.name for node in self._session.get_inputs()]
            output_names = [node.name for node in self._session.get_outputs()]
            is_pooled = _POOLED_OUTPUT in output_names
            self._output_name = _POOLED_OUTPUT if is_pooled else output_names[0]
            self.embed_text("test")
        except Exception as error:  # onnxruntime's exceptions have no other common base class
            raise UsageError(
                f"--embedding-model '{source}' is not a sentence model that can run: {error!r}."
            ) from None
        #: Identifies the model's files, wherever they were loaded from.
        self.digest = _hash_files([weights_path, tokenizer_path])

    def embed_text(self, text: str) -> Float64Array:
        """Return the mean of the token embeddings of `text`, or the model's own pooled output.

        Texts are never batched: a quantized model scales its activations over the whole batch, so
        a vector would depend on the other texts.
        """
        token_ids = np.array([self._tokenizer.encode(text[:_MAX_CHARACTERS]).ids], np.int64)
        inputs = {
            "input_ids": token_ids,
            "attention_mask": np.ones_like(token_ids),
            "token_type_ids": np.zeros_like(token_ids),
        }
        feed = {name: inputs[name] for name in self._input_names}
        [output] = self._session.run([self._output_name], feed)
        vector: Float64Array = output.reshape(-1, output.shape[-1]).mean(0, np.float64)
        return vector


def load_sentence_model(settings: Settings) -> SentenceModel:
    """Return the process's instance. Raise UsageError unless it has `settings.embedding_digest`."""
    source = settings.embedding_model or DEFAULT_EMBEDDING_MODEL
    model = _load_cached_model(source)
    if settings.embedding_digest not in (None, model.digest):
        raise UsageError(
            f"Embedding model mismatch: the stored digest is {settings.embedding_digest}, but "
            f"'{source}' has {model.digest}. Pass the original model's files as "
            "--embedding-model, or use a different --model."
        )
    return model


def pin_sentence_model(settings: Settings) -> Settings:
    """Validate `settings`, and return them with the location and digest of their sentence model."""
    settings.validate_embeddings()
    if not settings.embed:
        return settings
    source = settings.embedding_model or DEFAULT_EMBEDDING_MODEL
    if Path(source).is_dir():
        source = str(Path(source).absolute())
    settings = replace(settings, embedding_model=source)
    return replace(settings, embedding_digest=load_sentence_model(settings).digest)


_load_cached_model = lru_cache(maxsize=4)(SentenceModel)


def _find_file(source: str, names: Sequence[str]) -> Path:
    """Return the path of the first of `names` that `source` has, downloaded if necessary."""
    from huggingface_hub import errors, hf_hub_download

    if Path(source).is_dir():
        for name in names:
            if (path := Path(source, name)).is_file():
                return path
        raise UsageError(f"The --embedding-model directory '{source}' has no {' or '.join(names)}.")
    causes: list[Exception] = []
    for name in names:
        try:
            return Path(hf_hub_download(source, name))
        except errors.EntryNotFoundError as error:  # also if offline, and the file is not cached
            causes.append(error)
        except (OSError, ValueError) as error:
            causes = [error]
            break
    raise UsageError(
        f"--embedding-model '{source}' is not a directory, and its {' or '.join(names)} cannot be "
        f"downloaded from the Hugging Face hub: {str(causes[0]).strip().partition('\n')[0]}"
    )


def _hash_files(paths: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:_DIGEST_DIGITS]
