import pytest
import torch._inductor.config


@pytest.fixture(autouse=True)
def _compile_without_simd():
    """The C++ compiler is several times faster without the vector headers."""
    with torch._inductor.config.patch({'cpp.simdlen': 1}):
        yield
