import pickle

import pytest
import torch

pytest.importorskip("lightning")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

FIT = """
    import lightning
    from graphscope.integrations.lightning import GraphscopeCallback
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.trunk, self.head = nn.Linear(4, 4), nn.Linear(4, 1)
        def training_step(self, batch):
            h = self.trunk(batch).tanh()
            {}  # <-
            loss = self.head(h).square().mean()
            self.log("loss", loss)
            return loss
        def validation_step(self, batch):
            self.log("size", self.head(self.trunk(batch)).mean())
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())
    loader, callback = torch.utils.data.DataLoader(torch.randn(40, 4), 4), GraphscopeCallback(2, show=False)
    lightning.Trainer(
        max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False, callbacks={},
        accumulate_grad_batches=2, gradient_clip_val=1.0, enable_progress_bar=False,
    ).fit(Model(), loader, loader)
"""


@pytest.mark.parametrize("by_callback", [False, True])
@pytest.mark.parametrize(
    ("line", "kinds"),
    [("pass", []), ("h = h.detach()", ["graph-cut"]), ("h *= 2", ["inplace-conflict"])],
)
def test_fit(run, by_callback, line, kinds):
    result = run(FIT.format(line, "[callback]" if by_callback else "[]"), traced=not by_callback)
    if by_callback:
        result.trace = result.names["callback"].trace
    if kinds:
        assert result.assert_blames(*kinds).parameters == ("trunk.weight", "trunk.bias")
    else:
        result.assert_quiet()
        assert f"4 of 4 parameters were updated in {2 if by_callback else 5} steps" in str(
            result.trace
        )
    assert torch._C._len_torch_function_stack() == 0


def test_the_callback_can_be_sent_to_a_spawned_process():
    from graphscope.integrations.lightning import GraphscopeCallback

    assert pickle.loads(pickle.dumps(GraphscopeCallback(5)))._options.steps == 5
