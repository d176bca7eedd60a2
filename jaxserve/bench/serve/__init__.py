"""`jaxserve bench serve`, which takes the command lines of `vllm bench serve` and reports under its names."""
