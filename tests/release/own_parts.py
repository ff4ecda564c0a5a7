"""Our minGRU with a user's parts in it. The first release recorded the run that it must repeat."""

from flax import nnx

from jaxlm.models import mingru
from jaxlm.models.layers import Linear


class LoudCell(mingru.MinGRUCell):
    def __call__(self, x, *rest):
        return super().__call__(2 * x, *rest)


class DampedBlock(mingru.MinGRUBlock):
    def __call__(self, x, state, context):
        y, state = super().__call__(x, state, context)
        return (x + y) / 2, state


class Loud(mingru.MinGRU):
    """Also has a stock convolution, whose kernel has three axes, and two layers that share a kernel."""

    def __init__(self, config, *, rngs):
        super().__init__(config, rngs=rngs)
        width = config.d_model
        self.blocks = nnx.List([DampedBlock(config, LoudCell, rngs=rngs)])
        self.conv = nnx.Conv(width, width, 1, rngs=rngs)
        self.twin = Linear(width, width, std=0.1, rngs=rngs)
        self.twin.kernel = self.blocks[0].mlp.up.kernel

    def __call__(self, tokens, state=None, *, memory=None, key=None):
        output = super().__call__(tokens, state, key=key)
        return output._replace(hidden=self.twin(self.conv(output.hidden)) + (self.twin.kernel * 2).mean())


FAMILIES = {"loud": Loud}
