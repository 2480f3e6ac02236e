"""For drawn calls of which nearly every example is a new kernel, as is each step of shrinking."""

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

SIZES = st.sampled_from([1, 2, 15, 16, 17, 33, 65]) | st.integers(0, 80)


def few_examples(backend, config, in_a_sweep, usually=3):
    """The settings of so many examples on a CPU, and of three on a GPU or in the interpreter."""
    on_a_cpu = in_a_sweep if config.getoption("sweep") else usually
    return settings(
        max_examples=3 if backend.uses_triton else on_a_cpu,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
