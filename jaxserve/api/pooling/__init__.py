"""The routes that embed, score, rerank and classify, in the forms of OpenAI, vLLM and Cohere."""
