"""A tiny model whose replies in a check are scripted, while everything else is computed."""

from explorer.experiments.check.batch_decoder import BatchDecoder


class ReplyScript:
    """`replies` maps a text to the reply for prompts that contain it. The last match in a prompt wins."""

    def __init__(self, monkeypatch, replies):
        self.prompts, self.token_count = [], 0

        def generate_tokens(decoder, run, scenario, context, limit):
            tokens = decoder._context.tokens
            self.prompts.append(prompt := tokens.decode_bytes(context).decode())
            reply = replies[max((text for text in replies if text in prompt), key=prompt.rindex)]
            reply = reply(prompt, scenario.seed) if callable(reply) else reply
            for token in [*tokens.encode_fragment(reply), tokens.tokenizer.eos_token_id][:limit]:
                self.token_count += 1
                yield [token]

        monkeypatch.setattr(BatchDecoder, "generate_tokens", generate_tokens)
