"""Large inputs: the Qwen3-4B shape with random weights, and a long transcript."""

import json
import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from explorer.datasets.scenarios import load_scenario
from tests.support.tiny import SMALL

_WORDS = "the a report river market engine winter garden letter found moved slowly under before and of"


def build_qwen3_4b_shape(directory, width=2560, head=128, neuron_count=9728):
    """A smaller `width` and `head` keep its 350,000 neurons, at little cost."""
    if not directory.exists():
        shape = {
            "num_hidden_layers": 36,
            "intermediate_size": neuron_count,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
        }
        config = AutoConfig.for_model(
            "qwen3", hidden_size=width, head_dim=head, vocab_size=151_936, tie_word_embeddings=True, **shape
        )
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
        AutoTokenizer.from_pretrained(SMALL).save_pretrained(directory)
    return directory


def write_transcript(directory, tokens):
    """The calculator's conversation, with notes in the system prompt to bring it to this length."""
    scenario, rng = load_scenario("calculator"), random.Random(0)
    notes = " ".join(rng.choices(_WORDS.split(), k=tokens - 162))
    turns = [(m.role, m.content) for m in scenario.examples]
    turns = [("system", f"{scenario.system}\n{notes}"), *turns, ("user", scenario.question)]
    messages = [{"role": role, "content": content} for role, content in turns]
    path = directory / f"transcript-{tokens}.json"
    path.write_text(json.dumps(messages))
    return path
