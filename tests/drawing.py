"""For drawn calls of which nearly every example is a new kernel, as is each step of shrinking."""

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

SIZES = st.sampled_from([1, 2, 15, 16, 17, 33, 65]) | st.integers(0, 80)


def few_examples(backend, config, in_a_sweep):
    """The settings of three examples, or of more in a sweep on a CPU."""
    return settings(
        max_examples=in_a_sweep if config.getoption("sweep") and not backend.uses_triton else 3,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
