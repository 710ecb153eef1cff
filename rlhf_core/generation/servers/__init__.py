"""Sampling through an inference server, vLLM or SGLang, that is sent each policy's weights."""
