"""The names by which programs written for vLLM reach the engine. The engine knows none of them."""
