"""Hand-built facts, with which the checks are tested without torch."""

from graphscope._api.diagnose import diagnose
from graphscope._api.diagnosis import Loaded
from graphscope._api.options import Options
from graphscope._facts.flow import CutKind, Op
from graphscope._facts.history import Row, WeightChange
from graphscope._facts.places import Place, Site
from graphscope._facts.record import Facts
from graphscope._facts.training import Leaf, Optimizer


def line(number):
    return Site(Place("train.py", number))


class Training:
    """Named matrices in one optimizer, which is built on line 1 and steps on line 9."""

    def __init__(self, *names):
        self.facts = facts = Facts()
        self.leaves = {name: Leaf(i, (4, 4), True, name) for i, name in enumerate(names)}
        everything = (1 << len(names)) - 1
        for leaf in self.leaves.values():
            facts.leaves.all.append(leaf)
            op = Op(leaf.index, "leaf", None, None, (), leaf.shape, leaf.bit, {}, leaf=leaf.index)
            facts.leaves.ops[leaf.index] = op
        facts.leaves.trainable = facts.leaves.trainable_now = facts.grads.held = everything
        facts.optimizers.append(Optimizer("SGD", everything, line(1), 0, True, stepped_at=line(9)))
        facts.grads.last_backward = line(8)

    def steps(self, count, rate=0.1, **norms):
        """A parameter that is not named gets no gradient."""
        facts, clock = self.facts, self.facts.clock
        for _ in range(count):
            step = clock.updates + 1
            row = Row(line(9), step, step)
            for name, leaf in self.leaves.items():
                if name not in norms:
                    row.missing |= leaf.bit
                    continue
                row.norms[leaf.index], row.rates[leaf.index] = norms[name], rate
                row.changes[leaf.index] = WeightChange(1.0, rate * norms[name], True, False)
                leaf.got_gradient_in(step)
                facts.paths.got_gradient |= leaf.bit
                facts.grads.ever_filled |= leaf.bit
                facts.grads.ever_stepped |= leaf.bit
            facts.history.add(row)
            clock.iterations = clock.updates = clock.backwards = clock.full_backwards = step
            facts.optimizers[0].steps += 1
        return self

    def cut(self, name, number):
        """A `.detach()` on this line, whose result goes into each loss from the next step on."""
        cut = self.facts.flow.cut(CutKind.EXPLICIT, "detach", line(number))
        cut.leaves = cut.in_loss = self.leaves[name].bit
        cut.first_loss = self.facts.clock.updates + 1
        return self

    def diagnosis(self):
        def fail(doing, error, invalidates):
            raise error

        return Loaded(diagnose(self.facts, Options(), fail))
