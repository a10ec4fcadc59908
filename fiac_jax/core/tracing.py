"""Whether JAX is tracing for `train`, which may use forms that a user's own loop could not."""

import jax

# `train` is never differentiated or sharded. JAX keeps the traces of the two values apart.
in_train = jax.make_user_context(False)
