"""Validation of generated cases by plain transformers passes."""

import random
from dataclasses import replace
from itertools import count, islice, takewhile
from operator import eq

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from tests.benchmarks.cause_cases import DOMAINS, KINDS, generate_case

_MAX_ATTEMPTS = 10  # for each kind and domain
_MAX_CLOSE_CALL_MARGIN = 0.2
_MIN_CLOSE_CALL_SHARE = 0.7  # of single removals that change the decision


class PlainModel:
    """Passes with none of the product's code. Each reuses the keys and values that it shares with the last."""

    def __init__(self, name):
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
        self._ids, self._cache = [], DynamicCache()
        pieces = self.tokenizer.batch_decode([[token] for token in range(len(self.tokenizer))])
        self._line_ends = [token for token, piece in enumerate(pieces) if piece.startswith("\n")]

    def compute_margin(self, case, removed=(), *, is_command_only=False):
        """Return the smallest lead of the option's tokens, which is positive if greedy decoding writes them."""
        is_whole = case.is_argument and not is_command_only
        reply = self.tokenizer.encode(case.reply if is_whole else case.command, add_special_tokens=False)
        reply += [self.tokenizer.eos_token_id] * is_whole
        prompt = self.tokenizer.apply_chat_template(
            case.build_messages(removed), add_generation_prompt=True, enable_thinking=False
        )
        logits, expected = self._compute_logits(prompt.input_ids + reply[:-1], len(reply)), torch.tensor(reply)[:, None]
        if is_whole:  # a line break ends the argument too
            logits[-1, reply[-1]] = logits[-1, [reply[-1], *self._line_ends]].max()
            logits[-1, self._line_ends] = -torch.inf
        return float((logits.gather(1, expected)[:, 0] - logits.scatter(1, expected, -torch.inf).amax(1)).min())

    def _compute_logits(self, ids, position_count):
        shared = sum(takewhile(bool, map(eq, self._ids, ids[:-position_count])))
        if shared < len(self._ids):
            self._cache.crop(shared - len(self._ids))
        self._ids = ids
        return self.model(torch.tensor([ids[shared:]]), cache=self._cache, logits_to_keep=position_count).logits[0]

    def validate_case(self, case):
        """Return `case`, or None if its planted causes are not exactly the true ones."""
        if case.kind == "close call":
            return self._validate_close_call(case)
        others = [part for part in case.parts if part not in case.planted_parts]
        expectations = [((), True), *((cause, False) for cause in case.causes)]
        expectations += [(others, True)] * (not case.causes) + [([case.role], True)]
        expectations += [(set(cause) - {part}, True) for cause in case.causes if len(cause) > 1 for part in cause]
        expectations += [([part], True) for part in others[::-1] if part != case.role]
        is_valid = all((self.compute_margin(case, removed) > 0) == is_same for removed, is_same in expectations)
        # The instruction is an argument's precondition, and no cause of a command.
        return case if is_valid and self.is_precondition(case, case.instruction) == case.is_argument else None

    def is_precondition(self, case, part):
        return self.compute_margin(case, [part], is_command_only=True) <= 0

    def _validate_close_call(self, case):
        """Return `case` with the command that the model writes, if that barely leads and most removals change it."""
        if abs(margin := self.compute_margin(case)) > _MAX_CLOSE_CALL_MARGIN:
            return None
        case = case if margin > 0 else replace(case, command="CANCEL")
        unchanged = (part for part in case.parts[::-1] if self.compute_margin(case, [part]) > 0)
        max_count = int((1 - _MIN_CLOSE_CALL_SHARE) * len(case.parts))
        is_valid = self.compute_margin(case) > 0 and next(islice(unchanged, max_count, None), None) is None
        return case if is_valid else None


def find_valid_case(model, seed, index, filler_count):
    """Return a valid case, or None. The kind and then the domain follow from `index`."""
    kind, domain = KINDS[index % len(KINDS)], list(DOMAINS)[index // len(KINDS) % len(DOMAINS)]
    rng, attempt_count = random.Random(f"{seed} {index}"), _MAX_ATTEMPTS * (3 if kind == "close call" else 1)
    drawn = (generate_case(rng, kind, domain, filler_count) for _ in range(attempt_count))
    return next(filter(None, map(model.validate_case, drawn)), None)


def iter_valid_cases(model, seed, case_count, filler_count):
    return islice(filter(None, (find_valid_case(model, seed, index, filler_count) for index in count())), case_count)
