"""The API as Pydantic models: the one source of the CRDs and of offline validation."""
