"""A stand-in tokenizer for a made-up checkpoint: each byte of UTF-8 is the token with its value.

It is plain data in the format of Hugging Face's `tokenizers`, so it needs no remote code.
"""

from typing import Any

from kimi_ref.config import Config

_RELEASED_IDS = {"[BOS]": 163584, "[EOS]": 163585, "[UNK]": 163838, "[PAD]": 163839}
_MEDIA_MARKS = {"<|media_begin|>": 163602, "<|media_content|>": 163603, "<|media_end|>": 163604}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}


def _byte_characters() -> list[str]:
    """The format spells each byte as one visible character: its own, or the next from U+0100."""
    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or chr(byte) == " "]
    return [chr(256 + hidden.index(byte)) if byte in hidden else chr(byte) for byte in range(256)]


def _special_ids(config: Config) -> dict[str, int]:
    """The config's ids, then the releases', then the last ids that are free.

    In a vocabulary of 256 those take the place of bytes that UTF-8 never uses.
    """
    size, wanted = config.text.vocab_size, dict(_RELEASED_IDS)
    if vision := config.vision:
        wanted |= _MEDIA_MARKS
        if vision.projector_name == "multi_modal_projector":  # Kimi-VL's spelling
            wanted["<|media_start|>"] = wanted.pop("<|media_begin|>")
    stated = {"<|media_pad|>": config.media_token_id, "[PAD]": config.pad_token_id}
    ids: dict[str, int] = {}
    for token, number in [*stated.items(), *wanted.items()]:
        if number is not None and number < size and number not in ids.values():
            ids.setdefault(token, number)
    free = [n for n in range(size)[::-1][:16] if n not in ids.values()]
    return ids | dict(zip([token for token in wanted if token not in ids], free, strict=False))


def tokenizer_documents(config: Config) -> dict[str, dict[str, Any]]:
    """File name -> its JSON. Every id has a token, so whatever an engine samples can be printed."""
    size, characters, special = config.text.vocab_size, _byte_characters(), _special_ids(config)
    tokens = [*characters[:size], *(f"<unused{n}>" for n in range(256, size))]
    for token, number in special.items():
        tokens[number] = token
    # llama.cpp refuses a tokenizer with no merge. UTF-8 never uses these bytes, so it never fires.
    pair, merges = [characters[0xC0], characters[0xC1]], []
    spare = next((n for n in range(0xF5, size) if n not in special.values()), None)
    if spare and all(character in tokens for character in pair):
        tokens[spare], merges = "".join(pair), [" ".join(pair)]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": token, **flags, "special": True}
            for token, number in sorted(special.items(), key=lambda item: item[1])
        ],
        "pre_tokenizer": _BYTE_LEVEL | {"use_regex": False},
        "decoder": _BYTE_LEVEL,
        "model": {
            "type": "BPE",
            "unk_token": "[UNK]" if "[UNK]" in special else None,
            "vocab": {token: number for number, token in enumerate(tokens)},
            "merges": merges,
        },
    }
    roles = {f"{token[1:-1].lower()}_token": token for token in _RELEASED_IDS if token in special}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "additional_special_tokens": [token for token in special if token not in _RELEASED_IDS],
    }
    return {"tokenizer.json": tokenizer, "tokenizer_config.json": settings | roles}
