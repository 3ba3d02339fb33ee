"""Token selection under the model's generation config, through transformers' logits processors."""

import copy
import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from explorer.errors import UserError

# Maps next-token logits and the ids so far (the prompt, then generated tokens) to a token id.
Sampler = Callable[[np.ndarray, Sequence[int]], int]

# Guidance and watermarks keep state between steps, beam search needs several sequences, and a
# forced EOS would disguise a truncated reply as a finished one.
_OVERRIDES = {"guidance_scale": None, "watermarking_config": None, "num_beams": 1, "forced_eos_token_id": None}


class SamplerFactory:
    def __init__(self, model: Any) -> None:
        self._model = model

    def create_sampler(self, prompt_length: int, retained_ids: Sequence[int], temperature: float, seed: int) -> Sampler:
        """Return a sampler for one reply. A `temperature` of 0 is greedy, whatever the config says.

        `retained_ids` is the prompt without its removed tokens, which incur no penalty.
        """
        processors = self._create_processors(retained_ids, temperature)

        def select_token(logits: np.ndarray, ids: Sequence[int]) -> int:
            if processors:
                input_ids = torch.tensor([[*retained_ids, *ids[prompt_length:]]])
                # float64, because dividing by a small temperature can overflow float32.
                scores = torch.tensor(logits[None], dtype=torch.float64)
                logits = processors(input_ids, scores)[0].numpy()
            if temperature > 0:
                logits = logits + _draw_gumbel_noise(ids, seed, len(logits))
            return int(logits.argmax())

        return select_token

    @cached_property
    def _config(self) -> Any:
        """The model's generation config, completed as in `generate`."""
        config = copy.deepcopy(self._model.generation_config)
        defaults = config._get_default_generation_params()
        unset = {key: value for key, value in defaults.items() if getattr(config, key) is None}
        vars(config).update(unset | _OVERRIDES)
        self._model._prepare_special_tokens(config, device="cpu")
        return config

    def _create_processors(self, prompt_ids: Sequence[int], temperature: float) -> Any:
        config = copy.copy(self._config)
        config.do_sample, config.temperature = temperature > 0, float(temperature)
        if config.min_new_tokens is not None:  # which takes precedence
            config.min_length = None
        try:
            return self._model._get_logits_processor(
                config, input_ids_seq_length=len(prompt_ids), encoder_input_ids=torch.tensor([prompt_ids]), device="cpu"
            )
        except (TypeError, ValueError) as error:
            raise UserError(
                f"The model's generation config is invalid: {str(error).rstrip('. ')}. "
                "Correct its generation_config.json."
            ) from error


def _draw_gumbel_noise(ids: Sequence[int], seed: int, size: int) -> np.ndarray:
    """The noise is a function of `seed` and `ids`, so no draw depends on another."""
    digest = hashlib.sha256(f"{seed}:".encode() + np.asarray(ids, "<i8").tobytes()).digest()
    return np.random.default_rng(int.from_bytes(digest)).gumbel(size=size)
