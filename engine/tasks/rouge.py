"""ROUGE-L for texts in any script. By itself, torchmetrics would drop every letter that English does not have."""

import unicodedata

# Scripts that put no spaces between words are compared by character.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = rf"(?V1)[{_UNSPACED}]\p{{M}}*|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+"


def rouge(texts: list[str], references: list[str]) -> float:
    """The mean F1 of each text's longest common subsequence of words with its reference. Nothing is stemmed."""
    from torchmetrics.functional.text import rouge_score

    scores = rouge_score(texts, references, normalizer=_normalized, tokenizer=_words, rouge_keys="rougeL")
    return float(scores["rougeL_fmeasure"])


def _normalized(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _words(text: str) -> list[str]:
    import regex  # which knows scripts and combining marks

    return regex.findall(_WORD, text)
