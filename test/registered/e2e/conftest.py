import pytest


@pytest.fixture
def client(smollm):
    import openai  # slow, and the process that only hands out tests may load this file

    with openai.OpenAI(base_url=f"{smollm.url}/v1", api_key="none", max_retries=0) as client:
        yield client
