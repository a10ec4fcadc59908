import os

import hypothesis
import jax
import pytest

# Compiling takes most of the suite's time, and optimised code would gain little on such short runs.
os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, max_examples=25, deadline=None, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def compilations():
    """A list that gains an item for each program that XLA compiles."""
    seen = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    """Each holds memory maps, and XLA aborts a process that reaches the system's limit on them."""
    yield
    jax.clear_caches()
