"""What a request adds to the statistics as it ends. The intervals are vLLM's.

arrival ──queue──▶ first turn ──prefill──▶ first token ──decode──▶ last token
"""

import time

from jaxserve.engine.requests.request import Request
from jaxserve.engine.stats import Stats
from jaxserve.protocol.prompt_parts import Picture


def count_ended_request(stats: Stats, request: Request) -> None:
    now = time.monotonic()
    stats.request_latency.observe(now - request.arrived_at)
    stats.prompt_length.observe(len(request.prompt_token_ids))
    stats.num_choices.observe(len(request.choices))
    stats.max_tokens.observe(request.sampling.max_tokens)
    stats.longest_output.observe(max(len(choice.tokens) for choice in request.choices))
    for choice in request.choices:
        stats.output_length.observe(len(choice.tokens))
    if request.first_turn_at is None:
        return

    stats.uncached_prompt_length.observe(len(request.prompt_token_ids) - (request.num_cached_tokens or 0))
    stats.inference_time.observe(now - request.first_turn_at)
    stats.prefill_time.observe((request.first_token_at or now) - request.first_turn_at)
    if request.first_token_at is None:
        return

    stats.pictures += sum(isinstance(part, Picture) for part in request.parts)
    # The difference dips while other requests are under way, and a counter may not.
    stats.pictures_reused = max(stats.pictures_reused, stats.pictures - stats.pictures_encoded)
    stats.decode_time.observe(max(choice.last_token_at for choice in request.choices) - request.first_token_at)
    for choice in request.choices:
        if len(choice.tokens) > 1:
            seconds = choice.last_token_at - request.first_token_at
            stats.time_per_output_token.observe(seconds / (len(choice.tokens) - 1))
