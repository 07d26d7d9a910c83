"""From text and pictures to inputs, with the checkpoint's tokenizer and none of its code."""

import base64
import json
import re
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kimi_ref.errors import InputError
from kimi_ref.files import read_json, refuse_lfs_pointer
from kimi_ref.limits import check_limit
from kimi_ref.media.pipeline import describe, preprocess
from kimi_ref.model import Kimi
from kimi_ref.weights.loading.hub import download_if_there, is_repo_id
from kimi_ref.weights.loading.loader import origin_of, require_golden
from kimi_ref.weights.writing.tokenizer import tokenizer_documents

# How the releases split text before they merge its bytes. Their files do not hold this.
_UPPER, _LOWER = (
    rf"[{x}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for x in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_LEAD, _CLITIC = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CLITIC}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CLITIC}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
# They also cut the text after so many characters, and any run of one kind after so many.
PIECE, RUN = 400_000, 25_000


class Tokenizer(NamedTuple):
    encode: Callable[[str], list[int]]  # the name of a special token is plain text to it
    special: dict[str, int]


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise InputError(f"text: needs {name}: pip install 'kimi-ref[text]'") from None


def _pieces(text: str) -> Iterator[str]:
    for start in range(0, len(text), PIECE):
        piece = text[start : start + PIECE]
        runs = re.finditer(r"\s+|\S+", piece)
        cuts = [cut for run in runs for cut in range(run.start() + RUN, run.end(), RUN)]
        yield from (piece[a:b] for a, b in zip([0, *cuts], [*cuts, len(piece)], strict=True))


def _from_ranks(path: Path) -> Tokenizer:
    tiktoken, settings = _library("tiktoken"), path.with_name("tokenizer_config.json")
    refuse_lfs_pointer(path)
    try:
        lines = map(bytes.split, path.read_bytes().strip().splitlines())
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
        if len(set(ranks.values())) < len(ranks) or any(
            bytes([n]) not in ranks for n in range(256)
        ):
            raise ValueError("a byte has no rank, or two tokens share one")
        added = read_json(settings).get("added_tokens_decoder", {}) if settings.exists() else {}
        special = {entry["content"]: int(number) for number, entry in added.items()}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: not a tokenizer in tiktoken's format ({error})") from error
    bpe = tiktoken.Encoding(path.name, pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={})
    return Tokenizer(
        lambda text: [n for x in _pieces(text) for n in bpe.encode_ordinary(x)], special
    )


def _from_document(document: dict[str, Any], where: object) -> Tokenizer:
    library = _library("tokenizers")
    try:
        tokenizer = library.Tokenizer.from_str(json.dumps(document))
    except Exception as error:  # it raises no narrower kind
        raise InputError(f"{where}: not a tokenizer ({error})") from error
    tokenizer.encode_special_tokens = True
    tokenizer.no_truncation()
    tokenizer.no_padding()
    special = {x.content: n for n, x in tokenizer.get_added_tokens_decoder().items()}
    return Tokenizer(lambda text: tokenizer.encode(text, add_special_tokens=False).ids, special)


def _tokenizer(model: Kimi) -> Tokenizer:
    """A preset has the stand-in that `synth` would write for it."""
    if not (origin := origin_of(model)) or not origin.folder:
        return _from_document(tokenizer_documents(model.config)["tokenizer.json"], "the preset")
    if origin.folder.parent.name == "snapshots" and is_repo_id(repo := origin.weights.where):
        for file in ("tiktoken.model", "tokenizer_config.json", "tokenizer.json"):
            download_if_there(repo.partition("@")[0], origin.folder, file)
    if (path := origin.folder / "tiktoken.model").is_file():
        return _from_ranks(path)
    if (path := origin.folder / "tokenizer.json").is_file():
        return _from_document(read_json(path), path)
    raise InputError(f"{origin.folder}: has no tiktoken.model or tokenizer.json; give ids instead")


def _picture_ids(model: Kimi, tokenizer: Tokenizer, picture: Any) -> list[int]:
    """One placeholder, between the marks that the release puts around it."""
    special, text = tokenizer.special, model.config.text
    begin = "<|media_start|>" if "<|media_start|>" in special else "<|media_begin|>"
    marks = (begin, "<|media_content|>", "<|media_end|>")
    item, *later = describe([picture], model)
    if later or item.timestamp:
        raise InputError(f"{item.name}: a video needs a chat template, so give its prompt as ids")
    if missing := [mark for mark in marks if mark not in special]:
        raise InputError(f"text: the tokenizer has no {missing[0]}, which a picture needs")
    opening, content, end = (special[mark] for mark in marks)
    # K3 is told the picture's size. K2.5 is not, and has a newline after it.
    label = "image {}x{}".format(*item.size) if text.block_size else "image"
    after = "" if text.block_size or begin == "<|media_start|>" else "\n"
    inside = [*tokenizer.encode(label), content, model.config.media_token_id or 0]
    return [opening, *inside, end, *tokenizer.encode(after)]


def tokenize(model: Kimi, text: str, images: Sequence[Any] = ()) -> dict[str, Tensor]:
    """The inputs for some pictures followed by a text. No BOS and no chat template is added.

    Args:
        images: files or PIL images, as for `preprocess`.
    """
    require_golden(model)
    if not isinstance(text, str) or re.search("[\ud800-\udfff]", text):
        raise InputError("text: expected a string of valid Unicode")
    check_limit("text", len(text) // 16, "tokens")
    tokenizer, media = _tokenizer(model), preprocess(images, model) if images else {}
    ids = [n for picture in images for n in _picture_ids(model, tokenizer, picture)]
    if not (ids := ids + tokenizer.encode(text)):
        raise InputError("text: is empty")
    return {"input_ids": torch.tensor([ids])} | media
