"""Code shared by the vLLM and SGLang plug-ins."""
