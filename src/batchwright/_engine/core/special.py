"""The ids that a tokenizer gives a meaning of their own. Truncation and noise need them, long after `prepare`."""

import re
from collections.abc import Mapping

from msgspec import Struct

_MASK_TOKENS = ("[MASK]", "<mask>")
_SENTINEL = re.compile(r"<extra_id_(\d+)>")


class SpecialIds(Struct, frozen=True, omit_defaults=True):
    """A text is `prefix A suffix`, and a pair of texts is `pair_prefix A pair_middle B pair_suffix`.

    `control` holds the ids that no text gives. `sentinels` are T5's `<extra_id_0>`, `<extra_id_1>` and so on.
    """

    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    pair_prefix: tuple[int, ...] = ()
    pair_middle: tuple[int, ...] = ()
    pair_suffix: tuple[int, ...] = ()
    control: tuple[int, ...] = ()
    sentinels: tuple[int, ...] = ()
    mask: int | None = None

    @classmethod
    def among(cls, control_tokens: Mapping[int, str], mask_token: str | None = None) -> "SpecialIds":
        """All that the control tokens' own texts tell."""
        ids = {text: number for number, text in control_tokens.items()}
        sentinels = {int(match[1]): number for text, number in ids.items() if (match := _SENTINEL.fullmatch(text))}
        return cls(
            control=tuple(sorted(control_tokens)),
            sentinels=tuple(sentinels[place] for place in sorted(sentinels)),
            mask=next((ids[text] for text in (mask_token, *_MASK_TOKENS) if text in ids), None),
        )
