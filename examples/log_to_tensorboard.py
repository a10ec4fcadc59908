"""Log to TensorBoard from the callback. It needs `pip install tensorboardX`."""

from tensorboardX import SummaryWriter

import fiac_jax as fj

with SummaryWriter("runs/tensorboard") as writer:

    def log(metrics):
        for name in ("exact_return", "entropy", "critic_loss"):
            writer.add_scalar(name, float(fj.iqm(metrics[name])["iqm"]), int(metrics["step"]))

    run = fj.train(fj.one_step_ac(), fj.make_env("HazardGrid"), 5_000, seeds=8, callback=log)
